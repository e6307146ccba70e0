#pragma once

#include "engine/text/jinja/value.h"

// Python's operators.
namespace miser::text::jinja {

enum class Operator : char {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value operate(Operator op, const Value& left, const Value& right);
Value negate(const Value& number);

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);

// Stable. `keys` has a key for each item.
List sorted(const List& items, const List& keys, bool reverse);

}  // namespace miser::text::jinja
