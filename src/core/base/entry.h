#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

namespace miser::base {

// An item of a list setting with options of its own: "HEAD name=value name=value". Errors are `usage`, and quote only
// what an option's name shows to be no secret.
class Entry {
 public:
  static Result<Entry> parse(std::string_view text, std::initializer_list<std::string_view> names);

  const std::string& head() const { return head_; }
  bool has(std::string_view name) const { return options_.contains(name); }
  std::string text(std::string_view name) const;                // empty if absent
  std::vector<std::string> words(std::string_view name) const;  // of "a|b"
  Result<std::optional<int>> count(std::string_view name) const;

  // "name must be `expected`, not VALUE"
  Error wrong(std::string_view name, std::string_view expected) const;

 private:
  std::string head_;
  std::map<std::string, std::string, std::less<>> options_;
};

}  // namespace miser::base
