#include "loop/shrink/grids.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "core/base/check.h"
#include "core/base/half.h"
#include "engine/weights/quantize.h"
#include "engine/weights/scale_search.h"

namespace miser::shrink {
namespace {

using weights::TensorType;

// Steps from `finest` to `coarsest` times the one that covers the group, plain and mirrored.
std::vector<Candidate> scaled_steps(float finest, float coarsest, int count) {
  std::vector<Candidate> candidates;
  for (int i = 0; i < count; ++i) {
    const float factor = std::lerp(finest, coarsest, static_cast<float>(i) / static_cast<float>(count - 1));
    candidates.push_back({i % 2 == 0 ? factor : -factor, 0});
  }
  return candidates;
}

// Each end moves by up to a whole step, so every alignment of the levels with the weights is met.
std::vector<Candidate> moved_ends() {
  constexpr int kPlaces = 8;
  const auto place = [](int i) { return std::lerp(-0.5F, 0.9F, static_cast<float>(i) / (kPlaces - 1)); };
  std::vector<Candidate> candidates;
  for (int i = 0; i < kPlaces * kPlaces; ++i) candidates.push_back({place(i / kPlaces), place(i % kPlaces)});
  return candidates;
}

}  // namespace

const GridFamily& grids_of(TensorType type) {
  static const std::vector four = scaled_steps(0.78F, 1.15F, 48), uneven = scaled_steps(0.75F, 1.3F, 64),
                           five = scaled_steps(0.9F, 1.15F, 48), six = scaled_steps(0.96F, 1.12F, 24),
                           eight = scaled_steps(0.995F, 1.03F, 8), ends = moved_ends();
  const auto with = [](GridFamily grids, const std::vector<Candidate>& candidates) {
    grids.candidates = candidates.data();
    grids.candidate_count = static_cast<int>(candidates.size());
    return grids;
  };
  const int8_t* const iq4 = weights::kIq4Levels.data();
  // group, lowest and highest level, uneven levels, has a start, fewest and most units
  static const std::map<TensorType, GridFamily> families = {
      // Kernels that negate weights cannot take a level of -128.
      {TensorType::q8_0, with({32, -127, 127, nullptr, false, 0, 0}, eight)},
      {TensorType::q6_k, with({16, -32, 31, nullptr, false, -128, 127}, six)},
      {TensorType::q5_k, with({32, 0, 31, nullptr, true, 0, 63}, ends)},
      {TensorType::q5_1, with({32, 0, 31, nullptr, true, 0, 0}, ends)},
      {TensorType::q5_0, with({32, -16, 15, nullptr, false, 0, 0}, five)},
      {TensorType::q4_k, with({32, 0, 15, nullptr, true, 0, 63}, ends)},
      {TensorType::q4_0, with({32, -8, 7, nullptr, false, 0, 0}, four)},
      {TensorType::iq4_nl, with({32, -127, 113, iq4, false, 0, 0}, uneven)},
      {TensorType::iq4_xs, with({32, -127, 113, iq4, false, -32, 31}, uneven)},
  };
  MISER_CHECK(families.contains(type));
  return families.find(type)->second;
}

void choose_units(const GridFamily& grids, std::span<const float> block, weights::BlockParts& parts) {
  constexpr float kHeadroom = 1.03F;  // weights move a little before their turn comes
  float step = 0;
  float start = 0;
  for (size_t at = 0; at < block.size(); at += grids.group) {
    const weights::Range range = weights::range_of(block.subspan(at, grids.group));
    const float low = std::min(range.low, 0.0F);
    step = std::max(step, grids.has_start ? (range.high - low) / grids.highest : std::abs(range.peak() / grids.lowest));
    start = std::min(start, grids.has_start ? low : 0);
  }
  parts.scale = weights::f16_covering(kHeadroom * step / grids.most_units);
  parts.offset = weights::f16_covering(kHeadroom * start / grids.most_units);
}

void store_grid(const GridFamily& grids, int index, float step, float start, weights::BlockParts& parts) {
  if (grids.most_units == 0) {
    parts.scale = base::float_to_f16(step);
    parts.offset = base::float_to_f16(start);
    return;
  }
  const auto units = [](float value, uint16_t unit) {
    return static_cast<int8_t>(value == 0 ? 0 : std::lround(value / base::f16_to_float(unit)));
  };
  parts.sub_scales[index] = units(step, parts.scale);
  if (grids.has_start) parts.sub_offsets[index] = units(start, parts.offset);
}

std::array<uint8_t, 256> codes_of_levels(const GridFamily& grids) {
  std::array<uint8_t, 256> codes = {};
  const int highest = static_cast<int>(grids.highest);
  const int zero = grids.has_start ? 0 : highest + 1;
  const int count = grids.levels != nullptr ? static_cast<int>(weights::kIq4Levels.size()) : zero + highest + 1;
  for (int code = 0; code < count; ++code) {
    codes[(grids.levels != nullptr ? grids.levels[code] : code - zero) + 128] = static_cast<uint8_t>(code);
  }
  return codes;
}

}  // namespace miser::shrink
