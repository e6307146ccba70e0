#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/lexer.h"
#include "engine/text/jinja/limits.h"
#include "engine/text/jinja/print.h"

namespace miser::text::jinja {

// The parsers' place among the tokens. A "word" is a name or a symbol.
class TokenStream {
 public:
  // Counts one level of the parsers' recursion.
  class Nesting {
   public:
    explicit Nesting(TokenStream& stream) : levels_(stream.levels_) {
      if (levels_ == kMaxNesting) fail_at(stream.line(), "over the limit of {} levels of nesting", kMaxNesting);
      ++levels_;
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --levels_; }

   private:
    int& levels_;
  };

  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  const Token& next() { return tokens_[std::min(at_++, tokens_.size() - 1)]; }
  int line() const { return peek().line; }

  bool at(Token::Kind kind) const { return peek().kind == kind; }
  bool at(std::string_view word, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == word;
  }

  bool take(std::string_view word) {
    if (!at(word)) return false;
    ++at_;
    return true;
  }

  void expect(std::string_view word) {
    if (!take(word)) fail_expecting(fmt::format("'{}'", word));
  }

  const Token& expect(Token::Kind kind, std::string_view description) {
    if (!at(kind)) fail_expecting(description);
    return next();
  }

  [[noreturn]] void fail_expecting(std::string_view description) const {
    fail_at(line(), "expected {}, not {}", description, quoted(Str(peek().text)));
  }

 private:
  std::vector<Token> tokens_;
  size_t at_ = 0;
  int levels_ = 0;
};

}  // namespace miser::text::jinja
