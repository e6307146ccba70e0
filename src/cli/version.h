#pragma once

#include <string>
#include <string_view>

namespace miser::cli {

// What was built: a short hash, with "-dirty" if files differed from it, or "unknown" outside a git checkout.
std::string_view commit();

// Such as "miser 0.1.0 (commit 0123abcd4567, avx2)".
std::string version_line();

}  // namespace miser::cli
