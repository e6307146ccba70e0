#include "core/base/check.h"

#include <cstdio>
#include <cstdlib>

namespace miser::base {

void check_failed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "miser: internal error at %s:%d: expected %s\n", file, line, condition);
  std::abort();
}

}  // namespace miser::base
