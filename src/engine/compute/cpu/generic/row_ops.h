#pragma once

#include "engine/compute/cpu/generic/math.h"
#include "engine/compute/cpu/kernels.h"

namespace miser::compute::MISER_ISA {

// Calls work(first, count) for each vector of `size` floats. The whole ones get code of their own.
template <class Work>
MISER_INLINE void for_each_vector(int size, const Work& work) {
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) work(at, kLanes);
  if (at < size) work(at, size - at);
}

template <PanelStore::Mode Mode>
MISER_INLINE void store_panel_as(const PanelStore panel) {  // a copy, which the stores cannot change
  for_each_vector(panel.width, [&](int at, int count) MISER_INLINE_LAMBDA {
    const Float bias = panel.bias != nullptr ? load_first(panel.bias + at, count) : Float{};
    for (int t = 0; t < panel.tokens; ++t) {
      const float* const sums = panel.sums + t * kPanelRows + at;
      float* const out = panel.out + t * panel.stride + at;
      __builtin_prefetch(out + kPanelRows, 1);  // for the next panel: rows lie too far apart for the hardware to guess
      Float value = load<Float>(sums) + bias;
      if constexpr (Mode == PanelStore::Mode::gate) value = silu(value) * load<Float>(sums + kLanes);
      if constexpr (Mode == PanelStore::Mode::gate_by_out) value *= silu(load_first(out, count));
      if constexpr (Mode == PanelStore::Mode::add) value += load_first(out, count);
      store_first(out, count, value);
    }
  });
}

inline void store_panel(const PanelStore& panel) {
  using enum PanelStore::Mode;
  if (panel.mode == assign) store_panel_as<assign>(panel);
  if (panel.mode == add) store_panel_as<add>(panel);
  if (panel.mode == gate) store_panel_as<gate>(panel);
  if (panel.mode == gate_by_out) store_panel_as<gate_by_out>(panel);
}

inline float dot(const float* a, const float* b, int size) {
  Float sums[4] = {};
  int at = 0;
  for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
    MISER_UNROLL
    for (int v = 0; v < 4; ++v)
      sums[v] = multiply_add(load<Float>(a + at + v * kLanes), load<Float>(b + at + v * kLanes), sums[v]);
  }
  Float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; at < size; at += kLanes) sum = multiply_add(load_first(a + at, size - at), load_first(b + at, size - at), sum);
  return lane_sum(sum);
}

inline void rms_norm(const float* in, const float* weight, int size, float epsilon, float* out) {
  const float scale = 1 / __builtin_sqrtf(dot(in, in, size) / static_cast<float>(size) + epsilon);
  for_each_vector(size, [&](int at, int count) MISER_INLINE_LAMBDA {
    store_first(out + at, count, load_first(in + at, count) * scale * load_first(weight + at, count));
  });
}

// Each dimension becomes itself times its cosine plus its partner times its sine.
inline void rotate(float* head, int size, bool adjacent, const float* cosines, const float* sines) {
  const auto turn = [&](int at, int count, Float own, Float partner) MISER_INLINE_LAMBDA {
    store_first(head + at, count,
                multiply_add(partner, load_first(sines + at, count), own * load_first(cosines + at, count)));
  };
  if (adjacent) {
    for_each_vector(size, [&](int at, int count) MISER_INLINE_LAMBDA {
      const Float values = load_first(head + at, count);
      turn(at, count, values, as<Float>(as<Pairs>(values) << 32 | as<Pairs>(values) >> 32));
    });
    return;
  }
  for_each_vector(size / 2, [&](int at, int count) MISER_INLINE_LAMBDA {
    const Float x = load_first(head + at, count);
    const Float y = load_first(head + size / 2 + at, count);
    turn(at, count, x, y);
    turn(size / 2 + at, count, y, x);
  });
}

template <int Distance>
MISER_INLINE void butterflies(float* head, int size) {
  constexpr float kScale = 0.70710678F;
  if (size % (2 * Distance) != 0) return;
  for (int start = 0; start < size; start += 2 * Distance) {
    for (int i = start; i < start + Distance; ++i) {
      const float x = head[i];
      const float y = head[i + Distance];
      head[i] = (x + y) * kScale;
      head[i + Distance] = (x - y) * kScale;
    }
  }
  if constexpr (Distance < 64) butterflies<2 * Distance>(head, size);
}

// A Walsh-Hadamard transform of each run of up to 128 dimensions.
inline void spread(float* head, int size) { butterflies<1>(head, size); }

inline bool run_maxima(const float* logits, int runs, float* maxima) {
  Int largest = {};
  for (int run = 0; run < runs; ++run, logits += kLogitRun) {
    Float max = splat(-kInfinity);
    for (int i = 0; i < kLogitRun; i += kLanes) {
      max = larger(max, load<Float>(logits + i));
      largest = larger(largest, magnitude(load<Float>(logits + i)));
    }
    maxima[run] = largest_lane(max);
  }
  return largest_lane(largest) < as<int32_t>(kInfinity);
}

inline void run_masses(const float* logits, int runs, float max, float scale, float* masses) {
  for (int run = 0; run < runs; ++run, logits += kLogitRun) {
    Float sum = {};
    for (int i = 0; i < kLogitRun; i += kLanes) sum += exponential((load<Float>(logits + i) - max) * scale);
    masses[run] = lane_sum(sum);
  }
}

}  // namespace miser::compute::MISER_ISA
