#pragma once

#include <string>
#include <string_view>

namespace miser::isolate {

// What pulls a lever on a server that run::Endpoint names, with `value` or the missed `limit` in place; empty if
// nothing is known to.
std::string setting_for(std::string_view lever, std::string_view server, int value, std::string_view limit = {});

}  // namespace miser::isolate
