// The kernels' own source, as C++.

#include "engine/compute/cuda/kernels/attend.cu"
#include "engine/compute/cuda/kernels/multiply.cu"
#include "engine/compute/cuda/kernels/rotate.cu"
#include "engine/compute/cuda/kernels/rows.cu"
#include "engine/compute/cuda/kernels/sample.cu"
#include "engine/compute/cuda/kernels/unpack.cu"
