#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  explicit dim3(unsigned first, unsigned second = 1, unsigned third = 1) : x(first), y(second), z(third) {}
  dim3() = default;

  unsigned x = 1, y = 1, z = 1;
};
inline dim3 threadIdx, blockIdx, blockDim;

// Runs a kernel's threads as fibers, one block at a time. A lane runs until it meets its warp, and a warp until it
// meets its block. Blocks, warps and lanes go in the opposite order in every other launch, so a missing barrier reads
// what is not yet written. Threads that part ways at a meeting abort the program.
namespace miser::shim {

inline constexpr int kWarp = 32;
inline constexpr size_t kMostSharedBytes = 48 << 10;

// One call at a time.
void run_grid(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& thread);

inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }
void* launch_memory();
// A thread that ends without it aborts the program, since the next kernel could then overtake the one before.
void await_previous();
bool is_on_device(const void* data, size_t bytes);
void meet_block(int line);
// Returns every lane's value.
const std::array<uint64_t, kWarp>& meet_warp(unsigned mask, uint64_t value, int line);
// mma.m16n8k16, with four words of A and two of B.
void multiply_in_warp(bool is_f16, const std::array<uint32_t, 6>& words, float (&sums)[4], int line);

}  // namespace miser::shim
