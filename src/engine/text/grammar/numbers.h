#pragma once

#include <optional>
#include <string>

#include "core/base/json.h"
#include "engine/text/grammar/dfa.h"

namespace miser::text::grammar {

// A number as its digits, so that no comparison rounds.
struct Decimal {
  bool negative = false;
  std::string whole = "0";
  std::string fraction;  // without zeros at its end

  static Decimal of(const Json& number);
  std::string text() const;
  int compare(const Decimal& other) const;  // -1, 0 or 1
};

struct NumberRule {
  struct Bound {
    Decimal value;
    bool exclusive = false;
  };

  bool integer = false;
  std::optional<Bound> least;
  std::optional<Bound> most;
  std::optional<Decimal> multiple_of;

  void at_least(const Bound& bound);
  void at_most(const Bound& bound);
  bool limited() const { return least || most || multiple_of; }
  std::string key() const;

  // Whether an automaton can keep the remainders.
  static bool can_divide_by(const Decimal& divisor);

  // Over bytes. Only a number that has no limits and need not be an integer may have an exponent.
  std::optional<Dfa> compile(Work& work) const;
};

}  // namespace miser::text::grammar
