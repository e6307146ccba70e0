#pragma once

#include "engine/text/jinja/arguments.h"
#include "engine/text/jinja/value.h"

namespace miser::text::jinja {

// Python's `pattern % values` and `pattern.format(arguments)`.
Str format_percent(const Str& pattern, const Value& values);
Str format_braces(const Str& pattern, const Arguments& arguments);

}  // namespace miser::text::jinja
