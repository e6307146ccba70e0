#include "engine/weights/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/base/check.h"
#include "core/base/half.h"
#include "engine/weights/blocks.h"
#include "engine/weights/scale_search.h"

namespace miser::weights {
namespace {

using base::f16_to_float;
using base::float_to_f16;

constexpr uint16_t kF16NaN = 0x7e00;
constexpr float kMaxF16 = 65504;

// Magnitudes order like their bits, NaN last, and a maximum of integers vectorises.
float largest_magnitude(const float* values, int count) {
  int32_t largest = 0;
#pragma GCC unroll 1
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & 0x7fffffff);
  return std::bit_cast<float>(largest);
}

void write_q8_0(const float* __restrict values, std::byte* __restrict block) {
  // Adding the float just under a half and truncating rounds halves away from zero, as GGUF's reference does.
  constexpr float kAlmostHalf = 0x1.fffffep-2F;
  const float step = largest_magnitude(values, 32) / 127;
  const uint16_t scale = float_to_f16(step);
  std::memcpy(block, &scale, sizeof scale);
  if (!std::isnormal(step)) {
    std::memset(block + 2, 0, 32);
    return;
  }
  const float per_step = 1 / step;
#pragma GCC unroll 1
  for (int i = 0; i < 32; ++i) {
    const float level = values[i] * per_step;
    block[2 + i] = static_cast<std::byte>(static_cast<int32_t>(level + std::copysign(kAlmostHalf, level)));
  }
}

Grid centred(float step, int zero) { return {step, -step * static_cast<float>(zero)}; }

// `value` in whole `unit`s, rounded towards zero and kept in bounds.
int whole_units(float value, float unit, float low, float high) {
  const float units = value / unit;
  return std::isnan(units) ? 0 : static_cast<int>(std::clamp(units, low, high));
}

// A scale that overflowed makes its block infinite whatever the codes are, so any finite number serves to choose them.
float finite_value(uint16_t scale) { return std::clamp(f16_to_float(scale), -kMaxF16, kMaxF16); }

void fit_centred(std::span<const float> values, int zero, BlockParts& parts) {
  parts.scale = float_to_f16(fit_step(values, zero));
  round_to_grid(values, centred(finite_value(parts.scale), zero), 2 * zero - 1, parts.codes.data());
}

void fit_q5_1(std::span<const float> values, BlockParts& parts) {
  const Grid grid = fit_grid(values, 31, std::numeric_limits<float>::infinity());
  parts.scale = float_to_f16(grid.step);
  parts.offset = float_to_f16(grid.start);
  round_to_grid(values, {finite_value(parts.scale), finite_value(parts.offset)}, 31, parts.codes.data());
}

// The sub-scales that the format can store are tried directly: rounding a fitted one would undo the fit.
void fit_q6_k(std::span<const float> values, BlockParts& parts) {
  constexpr int kZero = 32;
  constexpr int kPeakSubScale = 124;  // leaves coarser choices for the sub-block with the peak
  parts.scale = f16_covering(range_of(values).peak() / (kZero * kPeakSubScale));
  const float unit = finite_value(parts.scale);
  for (size_t s = 0; s < 16; ++s) {
    const auto part = values.subspan(16 * s, 16);
    // From a step that clips the peak a little, to ever coarser ones.
    const int exact = whole_units(range_of(part).peak(), -kZero * unit, -127, 127);
    const int first = std::clamp(exact < 0 ? exact + 2 - kGridChoices : exact - 1, -128, 128 - kGridChoices);
    std::array<Grid, kGridChoices> grids;
    for (int i = 0; i < kGridChoices; ++i) grids[i] = centred(unit * static_cast<float>(first + i), kZero);
    const int best = best_grid(part, grids, 63);
    parts.sub_scales[s] = static_cast<int8_t>(first + best);
    round_to_grid(part, grids[best], 63, &parts.codes[16 * s]);
  }
}

// q4_k and q5_k: fits each sub-block freely, then tries the storable grids around that fit.
void fit_k(std::span<const float> values, int top, BlockParts& parts) {
  std::array<Grid, 8> fitted;
  Grid extreme;
  for (size_t s = 0; s < 8; ++s) {
    fitted[s] = fit_grid(values.subspan(32 * s, 32), top, 0);
    extreme = {std::max(extreme.step, fitted[s].step), std::min(extreme.start, fitted[s].start)};
  }
  parts.scale = f16_covering(extreme.step / 63);
  parts.offset = f16_covering(extreme.start / 63);
  const Grid unit = {finite_value(parts.scale), finite_value(parts.offset)};
  for (size_t s = 0; s < 8; ++s) {
    const auto part = values.subspan(32 * s, 32);
    const int steps = whole_units(fitted[s].step, unit.step, 0, 62);
    const int starts = whole_units(fitted[s].start, unit.start, 1, 61) - 1;
    std::array<Grid, kGridChoices> grids;
    for (int i = 0; i < kGridChoices; ++i) {
      grids[i] = {unit.step * static_cast<float>(steps + (i & 1)), unit.start * static_cast<float>(starts + (i >> 1))};
    }
    const int best = best_grid(part, grids, top);
    parts.sub_scales[s] = static_cast<int8_t>(steps + (best & 1));
    parts.sub_offsets[s] = static_cast<int8_t>(starts + (best >> 1));
    round_to_grid(part, grids[best], top, &parts.codes[32 * s]);
  }
}

void fit(TensorType type, std::span<const float> values, BlockParts& parts) {
  switch (type) {
    case TensorType::q4_0:
      return fit_centred(values, 8, parts);
    case TensorType::q5_0:
      return fit_centred(values, 16, parts);
    case TensorType::q5_1:
      return fit_q5_1(values, parts);
    case TensorType::q4_k:
      return fit_k(values, 15, parts);
    case TensorType::q5_k:
      return fit_k(values, 31, parts);
    case TensorType::q6_k:
      return fit_q6_k(values, parts);
    default:
      base::check_failed("the type can be written", __FILE__, __LINE__);
  }
}

// The type with blocks of 32 that published files put in the place of one with blocks of 256.
TensorType with_small_blocks(TensorType type) {
  if (type == TensorType::iq4_xs) return TensorType::iq4_nl;
  if (type == TensorType::q4_k) return TensorType::q5_0;
  if (type == TensorType::q5_k) return TensorType::q5_1;
  return type == TensorType::q6_k ? TensorType::q8_0 : type;
}

}  // namespace

uint16_t f16_covering(float value) {
  const uint16_t bits = float_to_f16(value);
  return std::abs(f16_to_float(bits)) < std::abs(value) ? bits + 1 : bits;
}

void quantize(TensorType type, std::span<const float> values, std::byte* blocks) {
  const TypeFacts layout = facts(type);
  MISER_CHECK(values.size() % layout.block_weights == 0);
  BlockParts parts;
  for (size_t at = 0; at < values.size(); at += layout.block_weights, blocks += layout.block_bytes) {
    if (type == TensorType::q8_0) {
      write_q8_0(&values[at], blocks);
      continue;
    }
    if (largest_magnitude(&values[at], layout.block_weights) < kMaxSearchedWeight) {
      fit(type, values.subspan(at, layout.block_weights), parts);
    } else {
      parts = {kF16NaN, 0, {}, {}, {}};
    }
    join_block(type, parts, blocks);
  }
}

TensorType running_type(const Tensor& tensor, std::optional<TensorType> wanted) {
  if (!wanted || is_quantized(tensor.type)) return tensor.type;
  for (const TensorType type : {*wanted, with_small_blocks(*wanted)}) {
    if (tensor.cols % facts(type).block_weights == 0) return type;
  }
  return tensor.type;
}

}  // namespace miser::weights
