#pragma once

// The gated delta net. Tokens are taken one at a time, so a result cannot depend on how a prompt is divided.

#include "engine/compute/cpu/generic/row_ops.h"

namespace miser::compute::MISER_ISA {

inline void convolve(const float* inputs, int64_t stride, const float* weights, int64_t weight_stride, int taps,
                     int size, float* out) {
  for_each_vector(size, [&](int at, int count) MISER_INLINE_LAMBDA {
    Float sum = {};
    for (int tap = 0; tap < taps; ++tap) {
      sum = multiply_add(load_first(inputs + tap * stride + at, count),
                         load_first(weights + tap * weight_stride + at, count), sum);
    }
    store_first(out + at, count, activate<Activation::silu>(sum));
  });
}

// The result is found from the matrix as it was, so that one pass over it serves the key and the query.
MISER_INLINE void delta_strip(float* strip, int key_size, const float* query, const float* key, DeltaTerms terms,
                              float* values, int count) {
  constexpr int kVectors = kStateStrip / kLanes;
  Float recalled[kVectors] = {};
  Float answer[kVectors] = {};
  for (int i = 0; i < key_size; ++i) {
    MISER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      auto entries = load<Float>(strip + i * kStateStrip + v * kLanes);
      conceal(entries);  // else g++ loads it twice
      recalled[v] = multiply_add(entries, splat(key[i]), recalled[v]);
      answer[v] = multiply_add(entries, splat(query[i]), answer[v]);
    }
  }
  Float changes[kVectors];
  MISER_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int lanes = larger(0, count - v * kLanes);
    changes[v] =
        multiply_add(recalled[v], splat(-terms.decay), load_first(values + v * kLanes, lanes)) * terms.strength;
    store_first(values + v * kLanes, lanes, multiply_add(changes[v], splat(terms.overlap), answer[v] * terms.decay));
  }
  for (int i = 0; i < key_size; ++i) {
    const Float factor = splat(key[i]);
    MISER_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const entries = strip + i * kStateStrip + v * kLanes;
      store(entries, multiply_add(changes[v], factor, load<Float>(entries) * terms.decay));
    }
  }
}

inline void delta(const DeltaRun& run) {
  for (int first = 0; first < run.value_size; first += kStateStrip) {
    for (int64_t t = 0; t < run.tokens; ++t) {
      delta_strip(run.state + first * run.key_size, run.key_size, run.queries + t * run.stride,
                  run.keys + t * run.stride, run.terms[t], run.values + t * run.stride + first, run.value_size - first);
    }
  }
}

}  // namespace miser::compute::MISER_ISA
