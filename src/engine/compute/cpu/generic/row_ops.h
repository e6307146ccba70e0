#pragma once

#include "engine/compute/cpu/generic/math.h"
#include "engine/compute/cpu/kernels.h"

namespace miser::compute::MISER_ISA {

inline void store_panel(const PanelStore& job) {
  const PanelStore panel = job;  // a copy that the stores cannot change
  for (int at = 0; at < panel.width; at += kLanes) {
    const int count = panel.width - at;
    const Float bias = panel.bias != nullptr ? load_first(panel.bias + at, count) : Float{};
    for (int t = 0; t < panel.tokens; ++t) {
      const float* const sums = panel.sums + t * kPanelRows + at;
      float* const out = panel.out + t * panel.stride + at;
      Float value = load<Float>(sums) + bias;
      if (panel.mode == PanelStore::Mode::gate) value = silu(value) * load<Float>(sums + kLanes);
      if (panel.mode == PanelStore::Mode::gate_by_out) value *= silu(load_first(out, count));
      if (panel.mode == PanelStore::Mode::add) value += load_first(out, count);
      store_first(out, count, value);
    }
  }
}

inline void rms_norm(const float* in, const float* weight, int size, float epsilon, float* out) {
  Float squares[2] = {};
  for (int i = 0; i < size; i += kLanes) {
    const Float value = load_first(in + i, size - i);
    const Float sum = multiply_add(value, value, squares[0]);
    squares[0] = squares[1];
    squares[1] = sum;
  }
  const float scale = 1 / __builtin_sqrtf(lane_sum(squares[0] + squares[1]) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; i += kLanes) {
    store_first(out + i, size - i, load_first(in + i, size - i) * scale * load_first(weight + i, size - i));
  }
}

template <int Stride>
MISER_INLINE void rotate_pairs(float* xs, float* ys, int pairs, const float* __restrict cosines,
                               const float* __restrict sines) {
  for (int i = 0; i < pairs; ++i) {
    const float x = xs[Stride * i];
    const float y = ys[Stride * i];
    xs[Stride * i] = x * cosines[i] - y * sines[i];
    ys[Stride * i] = y * cosines[i] + x * sines[i];
  }
}

inline void rotate(float* head, int size, bool adjacent, const float* cosines, const float* sines) {
  if (adjacent) {
    rotate_pairs<2>(head, head + 1, size / 2, cosines, sines);
  } else {
    rotate_pairs<1>(head, head + size / 2, size / 2, cosines, sines);
  }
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
