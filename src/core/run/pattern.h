#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "core/base/result.h"

namespace miser::run {

// What one search may take.
inline constexpr int kMaxPatternSteps = 1'000'000;  // from any one starting place
inline constexpr std::chrono::seconds kMaxPatternTime{1};
inline constexpr int kMaxPatternKibibytes = 64 << 10;

// A PCRE2 regular expression over UTF-8, whose \w, \d and \b know every script.
class Pattern {
 public:
  // Only a pattern that is known to take linear time can do without being `timed`.
  static Result<Pattern> compile(std::string_view source, bool timed = true);

  // The first match that starts at or after `from`. `text` is valid UTF-8. An error if the search passes a limit.
  Result<std::optional<std::string_view>> find(std::string_view text, size_t from = 0) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace miser::run
