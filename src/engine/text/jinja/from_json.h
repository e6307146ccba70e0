#pragma once

#include "core/base/json.h"
#include "engine/text/jinja/value.h"

namespace miser::text::jinja {

// Everything in the result, keys included, has the request as its origin.
Value from_request(const Json& json);

}  // namespace miser::text::jinja
