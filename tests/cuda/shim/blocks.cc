#include "blocks.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>

#include "core/base/check.h"
#include "core/base/half.h"

namespace miser::shim {
namespace {

namespace context = boost::context;

enum class Meeting { none, warp, f16_product, bf16_product, block, end };

struct Place {
  Meeting meeting = Meeting::none;
  int line = 0;

  bool operator==(const Place&) const = default;
};

struct Thread {
  context::fiber own;
  context::fiber scheduler;
  Place place;
  uint64_t value = 0;
  std::array<uint32_t, 6> words = {};
  float* sums = nullptr;
  bool has_awaited = false;
};

// They wait for the next block for ever, and so are never destroyed.
std::deque<Thread>& all_threads = *new std::deque<Thread>;
Thread* current = nullptr;
const std::function<void()>* kernel = nullptr;
std::array<uint64_t, kWarp> exchanged;
bool backwards = false;
alignas(16) std::array<std::byte, kMostSharedBytes + 64> shared;

void wait_at(Place place) {
  Thread& self = *current;
  self.place = place;
  self.scheduler = std::move(self.scheduler).resume();
}

void add_thread() {
  Thread& thread = all_threads.emplace_back();
  thread.own = {std::allocator_arg, context::protected_fixedsize_stack(256 << 10), [&thread](context::fiber&& from) {
                  thread.scheduler = std::move(from);
                  while (kernel != nullptr) {
                    (*kernel)();
                    MISER_CHECK(std::exchange(thread.has_awaited, false));
                    wait_at({Meeting::end});
                  }
                  return std::move(thread.scheduler);
                }};
}

unsigned in_turn(unsigned index, unsigned count) { return backwards ? count - 1 - index : index; }

// Where an element lies is written here as strides into column-major matrices, the form of CUTLASS's MMA_Traits for
// SM80_16x8x16, and so shares no formula with the kernels.
void multiply(const std::array<Thread*, kWarp>& lanes, bool is_f16) {
  // For the test that miser refuses a device whose results are wrong.
  static const int b_stride = std::getenv("MISER_SHIM_BROKEN") == nullptr ? 8 : 0;
  float a[16 * 16] = {};
  float b[8 * 16] = {};
  for (int i = 0; i < kWarp; ++i) {
    const auto element = [&](int index) {
      const auto bits = static_cast<uint16_t>(lanes[i]->words[index / 2] >> index % 2 * 16);
      return is_f16 ? base::f16_to_float(bits) : base::bf16_to_float(bits);
    };
    for (int v = 0; v < 8; ++v) a[i % 4 * 32 + i / 4 + v % 2 * 16 + v / 2 % 2 * 8 + v / 4 * 128] = element(v);
    for (int v = 0; v < 4; ++v) b[i % 4 * 16 + i / 4 + v % 2 * b_stride + v / 2 * 64] = element(8 + v);
  }
  float c[16 * 8] = {};
  for (int n = 0; n < 8; ++n) {
    for (int k = 0; k < 16; ++k) {
      for (int m = 0; m < 16; ++m) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  for (int i = 0; i < kWarp; ++i) {
    for (int v = 0; v < 4; ++v) lanes[i]->sums[v] += c[i % 4 * 32 + i / 4 + v % 2 * 16 + v / 2 * 8];
  }
}

// Until its barrier or its end.
Place run_warp(unsigned warp) {
  std::array<Thread*, kWarp> lanes = {};
  for (int i = 0; i < kWarp; ++i) lanes[i] = &all_threads[warp * kWarp + i];
  while (true) {
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + in_turn(i, kWarp);
      current = lanes[lane()];
      current->own = std::move(current->own).resume();
    }
    const Place place = lanes[0]->place;
    MISER_CHECK(std::ranges::count(lanes, place, &Thread::place) == kWarp);
    if (place.meeting >= Meeting::block) return place;
    if (place.meeting == Meeting::warp) {
      std::ranges::transform(lanes, exchanged.begin(), &Thread::value);
    } else {
      multiply(lanes, place.meeting == Meeting::f16_product);
    }
  }
}

void run_block(unsigned warps, size_t shared_bytes) {
  std::memset(shared.data(), 0xff, shared_bytes + 64);
  for (Place place; place.meeting != Meeting::end;) {
    place = run_warp(in_turn(0, warps));
    for (unsigned i = 1; i < warps; ++i) MISER_CHECK(run_warp(in_turn(i, warps)) == place);
  }
  MISER_CHECK(std::count(&shared[shared_bytes], &shared[shared_bytes] + 64, std::byte{0xff}) == 64);
}

}  // namespace

void run_grid(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& thread) {
  while (all_threads.size() < threads) add_thread();
  kernel = &thread;
  backwards = !backwards;
  blockDim = dim3(threads);
  const unsigned count = blocks.x * blocks.y * blocks.z;
  for (unsigned i = 0; i < count; ++i) {
    const unsigned index = in_turn(i, count);
    blockIdx = dim3(index % blocks.x, index / blocks.x % blocks.y, index / blocks.x / blocks.y);
    run_block(threads / kWarp, shared_bytes);
  }
}

void* launch_memory() { return shared.data(); }

void await_previous() { current->has_awaited = true; }

void meet_block(int line) { wait_at({Meeting::block, line}); }

const std::array<uint64_t, kWarp>& meet_warp(unsigned mask, uint64_t value, int line) {
  MISER_CHECK(mask == ~0U);
  current->value = value;
  wait_at({Meeting::warp, line});
  return exchanged;
}

void multiply_in_warp(bool is_f16, const std::array<uint32_t, 6>& words, float (&sums)[4], int line) {
  current->words = words;
  current->sums = sums;
  wait_at({is_f16 ? Meeting::f16_product : Meeting::bf16_product, line});
}

}  // namespace miser::shim
