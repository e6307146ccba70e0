#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

namespace miser::text::tokenizer {

struct Span {
  size_t begin = 0;
  size_t end = 0;

  std::string_view in(std::string_view text) const { return text.substr(begin, end - begin); }
};

// A pattern of a tokenizer file, run by PCRE2. Any thread may use it.
class Regex {
 public:
  static Result<Regex> compile(std::string_view oniguruma_pattern);
  static Result<Regex> literal(std::string_view text);

  const std::string& source() const { return source_; }  // empty for a literal

  // Replaces `matches` by those in `text`, which must be valid UTF-8, from left to right.
  Status find_all(std::string_view text, std::vector<Span>& matches) const;

 private:
  static Result<Regex> from_pcre(std::string_view pattern, uint32_t options);

  std::shared_ptr<const void> code_;
  std::string source_;
};

}  // namespace miser::text::tokenizer
