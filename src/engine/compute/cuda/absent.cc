#include "engine/compute/cuda/cuda_backend.h"

namespace miser::compute {
namespace {

Error not_built() {
  return failure(ErrorKind::usage, "this build has no CUDA back end; build one with `make CUDA=ON`");
}

}  // namespace

Result<std::unique_ptr<Backend>> make_cuda_backend(int /*threads*/) { return not_built(); }
Result<CudaCeilings> measure_cuda_ceilings() { return not_built(); }

}  // namespace miser::compute
