#include "engine/text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/unicode.h"

namespace miser::text::jinja {
namespace {

constexpr size_t npos = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";

// Every kind of line end becomes "\n", and one at the very end goes.
std::string normalise_newlines(std::string_view source) {
  std::string out;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) out += source[i] == '\r' ? '\n' : source[i];
  }
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() && {
    check_encoding();
    while (at_ < source_.size()) {
      const size_t opening = find_opening();
      read_text(opening);
      if (opening != npos) read_markup();
    }
    emit(Token::Kind::end, "");
    return std::move(tokens_);
  }

 private:
  char byte(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  bool is_one_of(size_t position, std::string_view letters) const { return letters.find(byte(position)) != npos; }
  bool reads(size_t position, std::string_view text) const {
    return position <= source_.size() && source_.substr(position).starts_with(text);
  }
  void emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  void move_to(size_t position) {
    line_ += static_cast<int>(std::count(source_.begin() + at_, source_.begin() + position, '\n'));
    at_ = position;
  }

  void check_encoding() {
    for (size_t i = 0; i < source_.size();) {
      const Character next = character_at(source_, i);
      if (source_.substr(i, next.bytes) != to_utf8(next.code)) {
        move_to(i);
        fail_at(line_, "the text is not UTF-8");
      }
      i += next.bytes;
    }
  }

  size_t find_opening() const {
    size_t brace = source_.find('{', at_);
    while (brace != npos && !is_one_of(brace + 1, "{%#")) brace = source_.find('{', brace + 1);
    return brace;
  }

  size_t after_opening(size_t opening) const { return opening + (is_one_of(opening + 2, "-+") ? 3 : 2); }

  // Emits the text up to the markup at `opening`, less the white space which that markup removes.
  void read_text(size_t opening) {
    const size_t end = std::min(opening, source_.size());
    std::string_view text = source_.substr(at_, end - at_);
    if (byte(end + 2) == '-') {
      text = text.substr(0, end_without_space(text));
    } else if (opening != npos && byte(end + 2) != '+' && byte(end + 1) != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && skip_space(text, last_line) == text.size()) text = text.substr(0, last_line);
    }
    if (!text.empty()) emit(Token::Kind::text, text);
    move_to(end);
  }

  // If `closer` stands at `position`, perhaps with a sign: where the text after it begins. Otherwise npos.
  size_t after_closing(size_t position, std::string_view closer) const {
    const bool is_block = closer != "}}";
    if (byte(position) == '-' && reads(position + 1, closer)) return skip_space(source_, position + 3);
    if (is_block && byte(position) == '+' && reads(position + 1, closer)) return position + 3;
    if (!reads(position, closer)) return npos;
    return position + (is_block && byte(position + 2) == '\n' ? 3 : 2);
  }

  // If the tag at `opening` holds only `name`: where its closer stands. Otherwise npos.
  size_t closer_of_bare_tag(size_t opening, std::string_view name) const {
    const size_t begin = skip_space(source_, after_opening(opening));
    if (!reads(begin, name)) return npos;
    const size_t closer = skip_space(source_, begin + name.size());
    return after_closing(closer, "%}") != npos ? closer : npos;
  }

  void read_markup() {
    if (byte(at_ + 1) == '#') {
      read_comment();
    } else if (byte(at_ + 1) == '{') {
      read_code(Token::Kind::print_begin, Token::Kind::print_end, "}}");
    } else if (const size_t closer = closer_of_bare_tag(at_, "raw"); closer != npos) {
      move_to(byte(closer) == '%' ? closer + 2 : after_closing(closer, "%}"));  // no newline is trimmed here
      read_raw();
    } else {
      read_code(Token::Kind::tag_begin, Token::Kind::tag_end, "%}");
    }
  }

  void read_comment() {
    const size_t begin = after_opening(at_);
    const size_t closer = source_.find("#}", begin);
    if (closer == npos) fail_at(line_, "a comment is never closed");
    move_to(after_closing(closer > begin && is_one_of(closer - 1, "-+") ? closer - 1 : closer, "#}"));
  }

  void read_raw() {
    for (size_t opening = source_.find("{%", at_); opening != npos; opening = source_.find("{%", opening + 2)) {
      const size_t closer = closer_of_bare_tag(opening, "endraw");
      if (closer == npos) continue;
      read_text(opening);
      move_to(after_closing(closer, "%}"));
      return;
    }
    fail_at(line_, "'raw' is never closed by 'endraw'");
  }

  void read_code(Token::Kind begin, Token::Kind end, std::string_view closer) {
    const int first_line = line_;
    emit(begin, source_.substr(at_, 2));
    move_to(after_opening(at_));
    braces_ = 0;
    for (move_to(skip_space(source_, at_)); at_ < source_.size(); move_to(skip_space(source_, at_))) {
      if (const size_t after = braces_ == 0 ? after_closing(at_, closer) : npos; after != npos) {
        emit(end, closer);
        move_to(after);
        return;
      }
      read_token();
    }
    fail_at(first_line, "'{}' is missing", closer);
  }

  void read_token() {
    if (is_one_of(at_, "'\"")) {
      read_string();
    } else if (is_one_of(at_, kDigits)) {
      read_number();
    } else if (const size_t end = end_of_name(); end > at_) {
      emit(Token::Kind::name, source_.substr(at_, end - at_));
      at_ = end;
    } else {
      read_symbol();
    }
  }

  size_t end_of_name() const {
    size_t end = at_;
    while (end < source_.size()) {
      const Character next = character_at(source_, end);
      if (next.code != '_' && !is_alphanumeric(next.code)) break;
      end += next.bytes;
    }
    return end;
  }

  void read_symbol() {
    std::string_view symbol = source_.substr(at_, character_at(source_, at_).bytes);
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (reads(at_, pair)) symbol = pair;
    }
    if (symbol != "!=" && !is_one_of(at_, "+-*/%~[](){}<>=.:|,")) fail_at(line_, "unexpected {}", quoted(Str(symbol)));
    if (symbol == "{") ++braces_;
    if (symbol == "}" && braces_-- == 0) fail_at(line_, "unexpected '}}'");
    emit(Token::Kind::symbol, symbol);
    at_ += symbol.size();
  }

  void read_number() {
    const auto digits_from = [this](size_t begin) {
      return std::min(source_.find_first_not_of("0123456789_", begin), source_.size());
    };
    const bool has_base = byte(at_) == '0' && is_one_of(at_ + 1, "xXoObB");
    const size_t whole_end = has_base ? end_of_name() : digits_from(at_);
    size_t end = whole_end;
    if (!has_base && source_[at_ - 1] != '.') {  // in `rows.0.1` both numbers are indices
      if (byte(end) == '.' && is_one_of(end + 1, kDigits)) end = digits_from(end + 1);
      const size_t exponent = end + (is_one_of(end + 1, "+-") ? 2 : 1);
      if (is_one_of(end, "eE") && is_one_of(exponent, kDigits)) end = digits_from(exponent);
    }
    emit(end == whole_end ? Token::Kind::integer : Token::Kind::real, source_.substr(at_, end - at_));
    std::erase(tokens_.back().text, '_');
    at_ = end;
  }

  void read_string() {
    std::string text;
    size_t next = at_ + 1;
    while (byte(next) != byte(at_)) {
      if (next >= source_.size()) fail_at(line_, "a string is never closed");
      const char letter = source_[next++];
      text += letter == '\\' && next < source_.size() ? read_escape(next) : std::string(1, letter);
    }
    emit(Token::Kind::string, text);
    move_to(next + 1);
  }

  // `next` is just past the backslash, and moves past the escape.
  std::string read_escape(size_t& next) const {
    const char letter = source_[next];
    if (const size_t known = std::string_view("\\'\"abfnrtv\n").find(letter); known != npos) {
      ++next;
      return letter == '\n' ? "" : std::string(1, "\\'\"\a\b\f\n\r\t\v"[known]);
    }
    if (letter == 'N') fail_at(line_, "escapes by a character's name are not supported");
    const bool octal = is_one_of(next, "01234567");
    if (!octal && !is_one_of(next, "xuU")) return "\\";
    const size_t width = octal ? 3 : size_t{2} << std::string_view("xuU").find(letter);
    if (!octal) ++next;
    const std::string_view digits = source_.substr(next, width);
    uint32_t code = 0;
    const size_t used = std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr - digits.begin();
    if ((!octal && used != width) || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) {
      fail_at(line_, "a \\{} escape names no character", letter);
    }
    next += used;
    return to_utf8(code);
  }

  std::string_view source_;
  size_t at_ = 0;
  int line_ = 1;
  int braces_ = 0;  // open in the current tag; while there are any, "}}" does not end it
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source) {
  const std::string normalised = normalise_newlines(source);
  return Lexer(normalised).run();
}

}  // namespace miser::text::jinja
