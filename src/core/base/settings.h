#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

namespace miser::base {

// The one declaration of a setting. Its flag (--kv-memory), variable (MISER_KV_MEMORY), config key (kv_memory),
// validation, help and reference entry all follow from it.
struct Setting {
  enum class Kind { toggle, integer, number, text, choice, list };

  std::string_view name;  // as the flag spells it: "kv-memory"
  Kind kind = Kind::text;
  std::string_view unit;      // names the value in help: "TOKENS", "FILE"
  std::string_view preset;    // the default, as a user would type it; empty if there is none
  double min = 0;             // of an integer or a number
  double max = 0;             // likewise
  std::string_view choices;   // of a choice, separated by '|'
  std::string_view help;      // one or two sentences; says what happens without a value, if there is no default
  char letter = 0;            // a short flag, such as 'p'
};

// Checked values. Asking for a setting that was not declared, or for a value that is absent, is a bug.
class Settings {
 public:
  using Given = std::map<std::string, std::vector<std::string>, std::less<>>;  // by name

  // A flag wins over a variable, that over the YAML file (none if `config_path` is empty), and that over the default.
  static Result<Settings> resolve(std::span<const Setting* const> declared, const Given& flags,
                                  const std::string& config_path);

  bool has(const Setting& setting) const;  // given, or has a default
  bool toggle(const Setting& setting) const;
  int64_t integer(const Setting& setting) const;
  double number(const Setting& setting) const;
  const std::string& text(const Setting& setting) const;  // also of a choice
  const std::vector<std::string>& list(const Setting& setting) const;

 private:
  Given values_;
};

}  // namespace miser::base
