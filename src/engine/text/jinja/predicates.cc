// Jinja's tests: the names after `is`.
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"

namespace miser::text::jinja {
namespace {

template <auto kHolds>
Value plain(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return kHolds(value);
}

template <Operator kOperator>
Value compared(const Value& value, const Arguments& arguments) {
  return operate(kOperator, value, arguments.only("other"));
}

bool leaves(const Value& value, const Value& divisor, int rest) {
  return equal(operate(Operator::modulo, value, divisor), rest);
}

Value divisible(const Value& value, const Arguments& arguments) { return leaves(value, arguments.only("num"), 0); }

// Values have no identity here. Equality within one type agrees with Python on none, true and false.
Value same_as(const Value& value, const Arguments& arguments) {
  const Value& other = arguments.only("other");
  return std::string_view(value.type_name()) == other.type_name() && equal(value, other);
}

bool is_undefined(const Value& value) { return value.undefined() != nullptr; }
bool is_defined(const Value& value) { return !is_undefined(value); }
bool is_none(const Value& value) { return value.is_none(); }
bool is_boolean(const Value& value) { return value.boolean() != nullptr; }
bool is_true(const Value& value) { return is_boolean(value) && value.truth(); }
bool is_false(const Value& value) { return is_boolean(value) && !value.truth(); }
bool is_integer(const Value& value) { return value.integer() != nullptr; }
bool is_float(const Value& value) { return value.real() != nullptr; }
bool is_number(const Value& value) { return value.is_number(); }
bool is_string(const Value& value) { return value.str() != nullptr; }
bool is_mapping(const Value& value) { return value.dict() != nullptr; }
bool is_escaped(const Value& value) { return is_string(value) && value.str()->is_markup(); }
bool is_even(const Value& value) { return leaves(value, 2, 0); }
bool is_odd(const Value& value) { return leaves(value, 2, 1); }
bool is_in_lower_case(const Value& value) { return has_case(to_str(value), Casing::lower); }
bool is_in_upper_case(const Value& value) { return has_case(to_str(value), Casing::upper); }
bool is_filter(const Value& value) { return is_string(value) && find_filter(value.str()->view()) != nullptr; }
bool is_test(const Value& value) { return is_string(value) && find_test(value.str()->view()) != nullptr; }

// jinja2's Undefined has the methods that these three look for.
bool is_callable(const Value& value) {
  return value.function() != nullptr || value.loop() != nullptr || is_undefined(value);
}

bool is_iterable(const Value& value) {
  return value.list() != nullptr || is_string(value) || is_mapping(value) || is_undefined(value);
}

bool is_sequence(const Value& value) {
  return is_iterable(value) && !value.is_list(List::Flavor::view) && !value.is_list(List::Flavor::generator);
}

constexpr Builtin kTests[] = {
    {"!=", compared<Operator::not_equal>},
    {"<", compared<Operator::less>},
    {"<=", compared<Operator::less_equal>},
    {"==", compared<Operator::equal>},
    {">", compared<Operator::greater>},
    {">=", compared<Operator::greater_equal>},
    {"boolean", plain<is_boolean>},
    {"callable", plain<is_callable>},
    {"defined", plain<is_defined>},
    {"divisibleby", divisible},
    {"eq", compared<Operator::equal>},
    {"equalto", compared<Operator::equal>},
    {"escaped", plain<is_escaped>},
    {"even", plain<is_even>},
    {"false", plain<is_false>},
    {"filter", plain<is_filter>},
    {"float", plain<is_float>},
    {"ge", compared<Operator::greater_equal>},
    {"greaterthan", compared<Operator::greater>},
    {"gt", compared<Operator::greater>},
    {"in", compared<Operator::in>},
    {"integer", plain<is_integer>},
    {"iterable", plain<is_iterable>},
    {"le", compared<Operator::less_equal>},
    {"lessthan", compared<Operator::less>},
    {"lower", plain<is_in_lower_case>},
    {"lt", compared<Operator::less>},
    {"mapping", plain<is_mapping>},
    {"ne", compared<Operator::not_equal>},
    {"none", plain<is_none>},
    {"number", plain<is_number>},
    {"odd", plain<is_odd>},
    {"sameas", same_as},
    {"sequence", plain<is_sequence>},
    {"string", plain<is_string>},
    {"test", plain<is_test>},
    {"true", plain<is_true>},
    {"undefined", plain<is_undefined>},
    {"upper", plain<is_in_upper_case>},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_in(kTests, name); }

}  // namespace miser::text::jinja
