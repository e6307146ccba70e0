#pragma once

#include "engine/text/jinja/value.h"

// Reaching into values.
namespace miser::text::jinja {

// `object.name` prefers a method to a key, `object[key]` a key to a method. What is missing is undefined.
Value get_attribute(const Value& object, const Str& name);
Value get_item(const Value& object, const Value& key);

// Follows a path such as "function.name" or "0", as the `attribute` of a filter does.
Value get_path(const Value& object, const Value& path);

// A bound is none if it was left out.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// What a loop visits: items, characters or keys.
List items_of(const Value& value);
List pairs_of(const Dict& dict);
size_t length_of(const Value& value);

}  // namespace miser::text::jinja
