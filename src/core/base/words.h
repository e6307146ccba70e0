#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Reading and writing the short ASCII words of flags, headers and system files.
namespace miser::base {

std::string_view trimmed(std::string_view text);
std::string_view without_bom(std::string_view text);  // UTF-8's byte-order mark
std::string lower_case(std::string_view text);
bool is_visible_ascii(std::string_view text);  // so without spaces, and safe in a header

// The trimmed pieces between separators, without the empty ones.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);

// Nothing unless the whole text is a number that fits T.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// Reads 4GiB, 1.5 GB, 512Mi or a plain count of bytes.
std::optional<int64_t> parse_bytes(std::string_view text);

// Milliseconds, from "600ms", "1.5 s", "2m", "1h" or "250us". Nothing without a unit (but "0" needs none), or if the
// number is negative or not finite.
std::optional<double> parse_duration(std::string_view text);

// Such as "861 B" or "256.6 MiB".
std::string format_bytes(int64_t bytes);

// "; did you mean X?" if one of `known` is a likely spelling of `word`, else "".
std::string suggestion(std::string_view word, const std::vector<std::string>& known);

// Empty if it is not set.
std::string environment_variable(const std::string& name);

}  // namespace miser::base
