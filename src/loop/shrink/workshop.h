#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "engine/compute/backend.h"
#include "loop/shrink/algebra.h"
#include "loop/shrink/samples.h"

namespace miser::shrink {

// What long work runs on, and whom it tells.
struct Workshop {
  Algebra algebra;
  std::function<Result<std::unique_ptr<compute::Backend>>()> make_backend;
  // An error from either stops the work. The second is asked often.
  std::function<Status(std::string_view stage, int64_t done, int64_t total)> progress;
  std::function<Status()> go_on;
};

}  // namespace miser::shrink
