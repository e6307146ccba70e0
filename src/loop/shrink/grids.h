#pragma once

#include <span>

#include "engine/weights/blocks.h"
#include "loop/shrink/kernels/kernels.h"

// What each type that can be written is able to store.
namespace miser::shrink {

const GridFamily& grids_of(weights::TensorType type);

// For a block of 256: sets its scale and offset to the units that its groups' steps and starts will be counted in.
void choose_units(const GridFamily& grids, std::span<const float> block, weights::BlockParts& parts);

// Stores the grid of the block's `index`-th group.
void store_grid(const GridFamily& grids, int index, float step, float start, weights::BlockParts& parts);

// By level + 128.
std::array<uint8_t, 256> codes_of_levels(const GridFamily& grids);

}  // namespace miser::shrink
