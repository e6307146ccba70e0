#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "engine/text/jinja/budget.h"
#include "engine/text/marked_text.h"

namespace miser::text::jinja {

// Who wrote a byte: the model's authors, in the template or the tokenizer's files, or the request.
enum class Origin : char { model, request };

// An immutable UTF-8 string that knows the origin of each byte. It is a window on a shared buffer that only grows at
// its end, so a substring costs nothing and `s = s + x` in a loop is linear.
class Str {
 public:
  static constexpr size_t npos = std::string_view::npos;

  Str() = default;
  explicit Str(std::string_view text, Origin origin = Origin::model);

  // Valid until the next operator+ on any string.
  std::string_view view() const;
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Origin origin(size_t byte) const;
  Str bytes(size_t begin, size_t end = npos) const;

  size_t length() const;               // in characters
  size_t offset(int64_t index) const;  // of a character, from the end if negative; npos outside [-length, length]

  // Marked by the filters `safe` and `escape`: adding a plain string to it escapes that string as HTML.
  bool is_markup() const { return markup_; }
  Str as_markup(bool markup = true) const;

  MarkedText marked() const;

  friend Str operator+(const Str& left, const Str& right);

 private:
  friend class StrBuilder;
  struct Buffer;

  std::shared_ptr<Buffer> buffer_;  // may be null if the string is empty
  uint32_t begin_ = 0;
  uint32_t size_ = 0;
  bool markup_ = false;
};

class StrBuilder {
 public:
  StrBuilder() = default;
  StrBuilder(const StrBuilder&) = delete;
  StrBuilder& operator=(const StrBuilder&) = delete;

  StrBuilder& add(const Str& text);
  StrBuilder& add(std::string_view text, Origin origin);
  StrBuilder& repeat(const Str& text, int64_t times);
  const Str& str() const { return text_; }

 private:
  friend Str operator+(const Str& left, const Str& right);

  Str::Buffer& grow(size_t bytes);

  Str text_;  // ends where its buffer does
};

}  // namespace miser::text::jinja
