#include "loop/measure/workload/dice.h"

#define XXH_INLINE_ALL
#define XXH_NO_XXH3
#include <xxhash.h>

namespace miser::measure {

uint64_t mixed(uint64_t digest, std::string_view text) { return XXH64(text.data(), text.size(), digest); }

}  // namespace miser::measure
