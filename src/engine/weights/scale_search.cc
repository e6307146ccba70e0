#include "engine/weights/scale_search.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace miser::weights {
namespace {

// A lane is a candidate, so sums need no reordering and every CPU gets the same bits.
using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kGroups = kGridChoices / kLanes;
using Candidates = std::array<Lanes, kGroups>;

// Adding this leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23F;

// Below this a step is 0 in any format, and its inverse could overflow.
constexpr float kTiny = 1e-30F;

// Of floats or Lanes.
template <class T>
T clamped(T value, T low, T high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

Lanes nearest(Lanes value, float low, float high) {
  return clamped(value, Lanes{} + low, Lanes{} + high) + kRounder - kRounder;
}

template <class T>
T inverse(T value) {
  return value > kTiny || value < -kTiny ? 1 / value : T{};
}

float lane(const Candidates& candidates, int index) { return candidates[index / kLanes][index % kLanes]; }

int least(const Candidates& errors) {
  int best = 0;
  float lowest = lane(errors, 0);
  for (int i = 1; i < kGridChoices; ++i) {
    best = lane(errors, i) < lowest ? i : best;
    lowest = std::min(lowest, lane(errors, i));
  }
  return best;
}

}  // namespace

Range range_of(std::span<const float> values) {
  Lanes low = Lanes{} + values[0];
  Lanes high = low;
  for (size_t i = 0; i < values.size(); i += kLanes) {
    Lanes next;
    std::memcpy(&next, &values[i], sizeof next);
    low = next < low ? next : low;
    high = next > high ? next : high;
  }
  return {std::min({low[0], low[1], low[2], low[3]}), std::max({high[0], high[1], high[2], high[3]})};
}

float fit_step(std::span<const float> values, int zero) {
  // How many levels beyond the lowest one the peak is put. Each choice gives codes, and those a least-squares step.
  constexpr Candidates kOvershoot = {Lanes{0, -0.2F, 0.2F, -0.4F}, Lanes{0.4F, -0.65F, 0.65F, -0.95F}};
  const auto lowest = static_cast<float>(-zero);
  const float per_peak = inverse(range_of(values).peak());
  Candidates value_code{};
  Candidates code_code{};
  for (const float value : values) {
    for (int g = 0; g < kGroups; ++g) {
      const Lanes code = nearest(value * ((lowest - kOvershoot[g]) * per_peak), lowest, -lowest - 1);
      value_code[g] += value * code;
      code_code[g] += code * code;
    }
  }
  Candidates steps;
  Candidates errors;  // less the sum of the squared values
  for (int g = 0; g < kGroups; ++g) {
    steps[g] = value_code[g] * inverse(code_code[g]);
    errors[g] = -steps[g] * value_code[g];
  }
  return lane(steps, least(errors));
}

Grid fit_grid(std::span<const float> values, int top, float highest_start) {
  // How many levels beyond the grid's ends the lowest and the highest value are put.
  constexpr Candidates kBelow = {Lanes{0, 0.35F, 0, 0.35F}, Lanes{-0.3F, 0.2F, -0.3F, 0.6F}};
  constexpr Candidates kAbove = {Lanes{0, 0, 0.35F, 0.35F}, Lanes{0.2F, -0.3F, -0.3F, 0.6F}};
  const Range range = range_of(values);
  const float low = std::min(range.low, highest_start);
  const float per_width = inverse(range.high - low);
  const auto levels = static_cast<float>(top);
  float rise_sum = 0;
  Candidates code_sum{};
  Candidates rise_code{};
  Candidates code_code{};
  for (const float value : values) {
    const float rise = value - low;
    rise_sum += rise;
    for (int g = 0; g < kGroups; ++g) {
      const Lanes code = nearest(rise * ((levels + kBelow[g] + kAbove[g]) * per_width) - kBelow[g], 0, levels);
      code_sum[g] += code;
      rise_code[g] += rise * code;
      code_code[g] += code * code;
    }
  }
  // The regression line of the rises on the codes.
  const float share = 1 / static_cast<float>(values.size());
  Candidates steps;
  Candidates errors;  // less the rises' variance
  for (int g = 0; g < kGroups; ++g) {
    const Lanes covariance = rise_code[g] - code_sum[g] * (rise_sum * share);
    steps[g] = covariance * inverse(code_code[g] - code_sum[g] * code_sum[g] * share);
    errors[g] = -steps[g] * covariance;
  }
  const int best = least(errors);
  const float start = low + (rise_sum - lane(steps, best) * lane(code_sum, best)) * share;
  if (start <= highest_start) return {lane(steps, best), start};
  // The best line through the highest start instead.
  const float lifted = lane(rise_code, best) + (low - highest_start) * lane(code_sum, best);
  return {lifted * inverse(lane(code_code, best)), highest_start};
}

int best_grid(std::span<const float> values, const std::array<Grid, kGridChoices>& grids, int top) {
  Candidates steps{};
  Candidates starts{};
  for (int i = 0; i < kGridChoices; ++i) {
    steps[i / kLanes][i % kLanes] = grids[i].step;
    starts[i / kLanes][i % kLanes] = grids[i].start;
  }
  const Candidates per_step = {inverse(steps[0]), inverse(steps[1])};
  Candidates errors{};
  for (const float value : values) {
    for (int g = 0; g < kGroups; ++g) {
      const Lanes rise = value - starts[g];
      const Lanes miss = rise - steps[g] * nearest(rise * per_step[g], 0, static_cast<float>(top));
      errors[g] += miss * miss;
    }
  }
  return least(errors);
}

void round_to_grid(std::span<const float> values, Grid grid, int top, uint8_t* __restrict codes) {
  const float per_step = inverse(grid.step);
  for (size_t i = 0; i < values.size(); ++i) {
    const float level = clamped((values[i] - grid.start) * per_step, 0.0F, static_cast<float>(top));
    codes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(level + kRounder));
  }
}

}  // namespace miser::weights
