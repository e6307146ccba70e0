#pragma once

#include <string>
#include <vector>

#include "core/base/result.h"

namespace miser::net {

// A name's addresses, sorted, as a URL spells them. Of a name with both kinds, the IPv4 ones. It blocks.
Result<std::vector<std::string>> resolve(const std::string& host);

}  // namespace miser::net
