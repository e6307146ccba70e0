#include "cli/version.h"

#include "engine/compute/cpu/cpu_backend.h"

namespace miser::cli {

std::string_view commit() {
  return
#include "commit.inc"
      ;
}

std::string version_line() {
  return fmt::format("miser {} (commit {}, {})", MISER_VERSION, commit(), compute::usable_isas().front());
}

}  // namespace miser::cli
