#include "engine/text/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/base/words.h"
#include "engine/text/grammar/pattern.h"

namespace miser::text::grammar {
namespace {

constexpr int kIntegerDigits = 18;  // fit 64 bits
constexpr int kRealDigits = 15;
constexpr int kLargestDivisor = 3600;  // without its decimal point

int sign_of(int difference) { return (difference > 0 ? 1 : 0) - (difference < 0 ? 1 : 0); }

std::optional<int> scaled_divisor(const Decimal& divisor) {
  return base::parse_number<int>(divisor.whole + divisor.fraction);
}

// What matters of the digits so far.
struct Reading {
  enum class Part : int8_t { nothing, sign, zero, whole, point, fraction };

  Part part = Part::nothing;
  bool negative = false;
  bool nonzero = false;
  std::array<int8_t, 2> orders = {};  // of its digits against each bound's
  int digits = 0;
  int decimals = 0;  // counted only while they matter
  int remainder = 0;

  auto operator<=>(const Reading&) const = default;
};

class NumberReader {
 public:
  explicit NumberReader(const NumberRule& rule)
      : rule_(rule),
        bounds_{rule.least ? &rule.least->value : nullptr, rule.most ? &rule.most->value : nullptr},
        divisor_(rule.multiple_of ? scaled_divisor(*rule.multiple_of).value_or(1) : 1),
        scale_(rule.multiple_of ? static_cast<int>(rule.multiple_of->fraction.size()) : 0),
        most_digits_(rule.integer ? kIntegerDigits : kRealDigits) {
    for (size_t i = 0; i < bounds_.size(); ++i) {
      // Only a bound that keeps the number away from zero, or one that is close to it, can need more digits.
      const Decimal* bound = bounds_[i];
      if (bound == nullptr || (bound->negative == (i == 0) && bound->whole != "0")) continue;
      const size_t whole = bound->whole == "0" ? 0 : bound->whole.size();
      most_digits_ = std::max(most_digits_, static_cast<int>(whole + bound->fraction.size()) + 1);
    }
  }

  std::optional<Reading> next(Reading at, char symbol) const {
    using enum Reading::Part;
    if (symbol == '-') return at.part == nothing ? std::optional(Reading{sign, true}) : std::nullopt;
    if (symbol == '.') {
      if (rule_.integer || (at.part != zero && at.part != whole)) return std::nullopt;
      return settled(at, point);
    }
    const bool in_fraction = at.part >= point;
    if (at.part == zero || at.digits == most_digits_) return std::nullopt;
    if (in_fraction && rule_.multiple_of && at.decimals == scale_) return std::nullopt;
    for (size_t i = 0; i < bounds_.size(); ++i) {
      if (!is_level(at, i)) continue;
      const std::string& digits = in_fraction ? bounds_[i]->fraction : bounds_[i]->whole;
      const size_t place = in_fraction ? at.decimals : at.digits;
      at.orders[i] = static_cast<int8_t>(sign_of(symbol - (place < digits.size() ? digits[place] : '0')));
    }
    at.part = in_fraction ? fraction : at.digits == 0 && symbol == '0' ? zero : whole;
    at.digits += at.part == zero ? 0 : 1;
    at.decimals = in_fraction && (rule_.multiple_of || is_level(at, 0) || is_level(at, 1)) ? at.decimals + 1 : 0;
    at.nonzero = at.negative && (at.nonzero || symbol != '0');
    at.remainder = (10 * at.remainder + (symbol - '0')) % divisor_;
    return at;
  }

  bool accepts(Reading at) const {
    using enum Reading::Part;
    if (at.part == zero || at.part == whole) at = settled(at, fraction);
    if (at.part != fraction || at.negative != at.nonzero) return false;
    for (int decimals = at.decimals; decimals < scale_; ++decimals) at.remainder = 10 * at.remainder % divisor_;
    return at.remainder == 0 && (!rule_.least || order(at, 0) >= (rule_.least->exclusive ? 1 : 0)) &&
           (!rule_.most || order(at, 1) <= (rule_.most->exclusive ? -1 : 0));
  }

 private:
  bool compares(const Reading& at, size_t i) const {
    return bounds_[i] != nullptr && bounds_[i]->negative == at.negative;
  }
  bool is_level(const Reading& at, size_t i) const { return compares(at, i) && at.orders[i] == 0; }

  // At the end of the whole part, the longer one is the larger.
  Reading settled(Reading at, Reading::Part part) const {
    for (size_t i = 0; i < bounds_.size(); ++i) {
      if (!compares(at, i)) continue;
      const int longer = sign_of(std::max(at.digits, 1) - static_cast<int>(bounds_[i]->whole.size()));
      if (longer != 0) at.orders[i] = static_cast<int8_t>(longer);
    }
    at.part = part;
    return at;
  }

  int order(const Reading& at, size_t i) const {
    const bool has_more = is_level(at, i) && at.decimals < std::ssize(bounds_[i]->fraction);
    return (at.negative ? -1 : 1) * (!compares(at, i) ? 1 : has_more ? -1 : at.orders[i]);
  }

  const NumberRule& rule_;
  std::array<const Decimal*, 2> bounds_;
  int divisor_;
  int scale_;
  int most_digits_;
};

}  // namespace

Decimal Decimal::of(const Json& number) {
  std::string text = number.dump();
  if (number.is_number_float()) {
    std::array<char, 400> digits{};
    text.assign(digits.data(),
                std::to_chars(digits.begin(), digits.end(), number.get<double>(), std::chars_format::fixed).ptr);
  }
  const size_t start = text.starts_with('-') ? 1 : 0;
  const size_t point = std::min(text.find('.'), text.size());
  return {number.get<double>() < 0, text.substr(start, point - start), text.substr(std::min(point + 1, text.size()))};
}

std::string Decimal::text() const { return (negative ? "-" : "") + whole + (fraction.empty() ? "" : ".") + fraction; }

int Decimal::compare(const Decimal& other) const {
  const auto magnitude = [](const Decimal& each) { return std::tuple(each.whole.size(), each.whole, each.fraction); };
  const int larger = negative != other.negative || magnitude(*this) > magnitude(other) ? 1
                     : magnitude(*this) < magnitude(other)                             ? -1
                                                                                       : 0;
  return negative ? -larger : larger;
}

void NumberRule::at_least(const Bound& bound) {
  if (!least || bound.value.compare(least->value) >= (bound.exclusive ? 0 : 1)) least = bound;
}

void NumberRule::at_most(const Bound& bound) {
  if (!most || most->value.compare(bound.value) >= (bound.exclusive ? 0 : 1)) most = bound;
}

std::string NumberRule::key() const {
  const auto text = [](const std::optional<Bound>& bound) {
    return bound ? bound->value.text() + (bound->exclusive ? "!" : "") : "";
  };
  return fmt::format("{} {} {} {}", integer, text(least), text(most), multiple_of.value_or(Decimal()).text());
}

bool NumberRule::can_divide_by(const Decimal& divisor) {
  const int scaled = scaled_divisor(divisor).value_or(0);
  return !divisor.negative && scaled > 0 && scaled <= kLargestDivisor && divisor.fraction.size() < kRealDigits;
}

std::optional<Dfa> NumberRule::compile(Work& work) const {
  if (!integer && !limited()) {
    Result<Dfa> any = compile_pattern(R"(-?(0|[1-9]\d{0,17})(\.\d{1,20})?([eE][+-]?\d\d?)?)", Match::whole, work);
    return any.ok() ? std::optional(*std::move(any)) : std::nullopt;
  }
  const NumberReader reader(*this);
  return Dfa::explore(Reading(), work, [&](const Reading& at, const auto& go) {
    for (const char symbol : std::string_view("-.0123456789")) {
      if (const std::optional<Reading> next = reader.next(at, symbol)) go({symbol, symbol}, *next);
    }
    return reader.accepts(at);
  });
}

}  // namespace miser::text::grammar
