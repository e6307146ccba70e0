#pragma once

#include <memory>

#include "core/base/result.h"
#include "engine/compute/backend.h"

// A program links one definition of these: the back end, the back end on the tests' host shim, or absent.cc.
namespace miser::compute {

// On the first GPU that CUDA shows. The threads convert weights as they load.
// It refuses experts, recurrent state and f32 matrices when they are loaded, and has no ops for encoders.
Result<std::unique_ptr<Backend>> make_cuda_backend(int threads);

struct CudaCeilings {
  double memory = 0;  // bytes a second that a copy reads and writes
  double bf16 = 0;    // operations a second, two to a multiply-add, in a large product of cuBLAS
};

Result<CudaCeilings> measure_cuda_ceilings();

}  // namespace miser::compute
