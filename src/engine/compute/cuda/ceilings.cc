#include <algorithm>
#include <bit>
#include <random>
#include <vector>

#include "engine/compute/cuda/cuda_backend.h"
#include "engine/compute/cuda/gpu.h"

namespace miser::compute {
namespace cuda {
namespace {

constexpr int kCeilingRounds = 10;

template <class Work>
Result<double> least_seconds(const Gpu& device, const Work& work) {
  MISER_ASSIGN(const Event start, create_event());
  MISER_ASSIGN(const Event end, create_event());
  double least = INFINITY;
  for (int round = 0; round < kCeilingRounds; ++round) {
    MISER_CUDA(cudaEventRecord(start.get(), device.stream()));
    MISER_TRY(work());
    MISER_CUDA(cudaEventRecord(end.get(), device.stream()));
    MISER_TRY(device.wait());
    MISER_ASSIGN(const double seconds, seconds_between(start, end));
    least = std::min(least, seconds);
  }
  return least;
}

Result<double> copy_rate(const Gpu& device) {
  const int64_t bytes = int64_t{16} * device.properties().l2CacheSize;
  Memory memory;
  MISER_TRY(memory.reserve(2 * bytes));
  const auto copy = [&] { return device.copy(memory.data() + bytes, memory.data(), bytes); };
  MISER_ASSIGN(const double seconds, least_seconds(device, copy));
  return 2 * static_cast<double>(bytes) / seconds;
}

// On random numbers, since zeros draw less power and so run faster.
Result<double> product_rate(const Gpu& device) {
  const auto side = static_cast<int>(std::bit_floor(64U * device.properties().multiProcessorCount));
  const int64_t count = int64_t{side} * side;
  std::vector<uint16_t> values(count);
  std::ranges::generate(values, [random = std::minstd_rand()]() mutable { return 0x3e00 | (random() & 0x81ff); });
  Memory in;
  Memory out;
  MISER_TRY(in.reserve(2 * count));
  MISER_TRY(out.reserve(4 * count));
  MISER_TRY(device.upload(in.data(), values.data(), in.size()));
  const Product product = {false, side, side, side, in.data(), side, in.data(), side, out.data<float>(), side};
  MISER_ASSIGN(const double seconds, least_seconds(device, [&] { return device.multiply(product); }));
  return 2 * static_cast<double>(count) * side / seconds;
}

}  // namespace
}  // namespace cuda

Result<CudaCeilings> measure_cuda_ceilings() {
  MISER_ASSIGN(const cuda::Gpu device, cuda::Gpu::open());
  CudaCeilings ceilings;
  MISER_ASSIGN(ceilings.memory, cuda::copy_rate(device));
  MISER_ASSIGN(ceilings.bf16, cuda::product_rate(device));
  return ceilings;
}

}  // namespace miser::compute
