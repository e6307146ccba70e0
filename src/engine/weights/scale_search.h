#pragma once

#include <array>
#include <cstdint>
#include <span>

// Choosing, for a few dozen weights, the evenly spaced levels that leave the least squared error.
// Spans hold a multiple of four values, each smaller in magnitude than kMaxSearchedWeight.
namespace miser::weights {

inline constexpr float kMaxSearchedWeight = 0x1p32F;  // no f16 scale reaches this far

// Level i is step * i + start, for i from 0 to `top`.
struct Grid {
  float step = 0;
  float start = 0;
};

struct Range {
  float low = 0;
  float high = 0;

  float peak() const { return -low > high ? low : high; }
};

Range range_of(std::span<const float> values);

// The step of a grid whose level `zero`, of 2 * zero, is 0. Its sign puts the largest weight on the longer side.
float fit_step(std::span<const float> values, int zero);

// A grid with a positive step that starts near the lowest value, and no higher than `highest_start`.
Grid fit_grid(std::span<const float> values, int top, float highest_start);

// The index of the grid with the least error.
inline constexpr int kGridChoices = 8;
int best_grid(std::span<const float> values, const std::array<Grid, kGridChoices>& grids, int top);

// Each value's nearest level.
void round_to_grid(std::span<const float> values, Grid grid, int top, uint8_t* codes);

}  // namespace miser::weights
