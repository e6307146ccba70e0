#include <charconv>
#include <cmath>
#include <optional>

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/strings.h"

namespace miser::text::jinja {
namespace {

constexpr int64_t kMostDecimals = 308;

// All of the text as a number. `base` is given for integers.
template <class T, class... Base>
std::optional<T> parse(const Str& text, Base... base) {
  spend_bytes(4 * text.size());
  std::string digits(strip(text, nullptr, Side::both).view());
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  if (((base == 16 && digits.starts_with("0x")) || ...)) digits.erase(0, 2);
  T number{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

// A number read from text is the request's if any of the text was.
Origin origin_of(const Value& value) {
  const Str* text = value.str();
  for (size_t i = 0; text != nullptr && i < text->size(); ++i) {
    if (text->origin(i) == Origin::request) return Origin::request;
  }
  return value.origin();
}

std::optional<double> real_of(const Value& value) {
  value.require_defined();
  if (value.is_number()) return value.as_real();
  return value.str() != nullptr ? parse<double>(*value.str()) : std::nullopt;
}

Value to_int(const Value& value, const Arguments& arguments) {
  const auto [fallback, base] = arguments.bind("default", "base");
  if (value.is_whole()) return Value(value.as_integer()).from(value.origin());
  const int64_t radix = base.index_or(10);
  if (radix < 2 || radix > 36) fail("the base must be from 2 to 36, not {}", radix);
  if (const Str* text = value.str()) {
    if (const auto whole = parse<int64_t>(*text, static_cast<int>(radix))) return Value(*whole).from(origin_of(value));
  }
  const std::optional<double> real = real_of(value);
  return real && std::isfinite(*real) ? Value(whole_part(*real)).from(origin_of(value)) : fallback.value_or(0);
}

Value to_float(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.bind("default");
  const std::optional<double> real = real_of(value);
  return real ? Value(*real).from(origin_of(value)) : fallback.value_or(0.0);
}

Value absolute(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return std::signbit(value.as_real()) ? negate(value) : operate(Operator::add, value, 0);
}

Value rounded(const Value& value, const Arguments& arguments) {
  const auto [precision, method] = arguments.bind("precision", "method");
  const int64_t decimals = precision.index_or(0);
  if (std::abs(decimals) > kMostDecimals) exceed(kMostDecimals, "decimals");
  const Str how = method.value_or(Str("common")).as_str();
  const double scale = std::pow(10.0, static_cast<double>(std::abs(decimals)));
  const double scaled = decimals < 0 ? value.as_real() / scale : value.as_real() * scale;
  const auto unscaled = [&](double whole) { return decimals < 0 ? whole * scale : whole / scale; };
  if (how.view() == "ceil") return Value(unscaled(std::ceil(scaled) + 0.0)).from(value.origin());
  if (how.view() == "floor") return Value(unscaled(std::floor(scaled))).from(value.origin());
  if (how.view() != "common") fail("the method of rounding must be common, ceil or floor");
  if (decimals < 0) {
    const double result = unscaled(std::nearbyint(scaled));
    return (value.is_whole() ? Value(whole_part(result)) : Value(result)).from(value.origin());
  }
  if (value.is_whole()) return Value(value.as_integer()).from(value.origin());
  // Through decimal text, which rounds the exact value: 2.675 is a little less than it looks.
  spend(16 + decimals);
  const Str text(fmt::format("{:.{}f}", value.as_real(), decimals));
  return Value(parse<double>(text).value_or(value.as_real())).from(value.origin());
}

constexpr Builtin kNumberFilters[] = {{"abs", absolute}, {"float", to_float}, {"int", to_int}, {"round", rounded}};

}  // namespace

std::span<const Builtin> number_filters() { return kNumberFilters; }

Integer whole_part(double number) {
  if (!(std::abs(number) < 0x1p126)) fail("{} is too large for an integer", number);
  return static_cast<Integer>(number);
}

}  // namespace miser::text::jinja
