#pragma once

#include <span>
#include <string_view>

#include "engine/text/jinja/arguments.h"
#include "engine/text/jinja/value.h"

// The filters, tests, methods and functions that a template can call.
namespace miser::text::jinja {

struct Builtin {
  std::string_view name;
  Value (*run)(const Value& self, const Arguments& arguments);  // null for a method that would change its object
};

// Each gives nullptr if there is none of that name.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(const Value& object, std::string_view name);
const Builtin* find_global(std::string_view name);

inline const Builtin* find_in(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

// Shared between the tables.
std::span<const Builtin> sequence_filters();
std::span<const Builtin> number_filters();
std::span<const Builtin> string_methods();
Value to_json(const Value& value, const Arguments& arguments);
Integer whole_part(double number);

}  // namespace miser::text::jinja
