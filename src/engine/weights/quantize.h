#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "engine/weights/tensor.h"

namespace miser::weights {

// Writes GGUF blocks of q8_0, q5_0, q5_1, q4_0, q6_k, q5_k or q4_k. `values` is a whole number of blocks.
// A block with a value that is not finite gets a scale that is not finite.
void quantize(TensorType type, std::span<const float> values, std::byte* blocks);

// An f16 no smaller in magnitude than `value`. Units of sub-scales are often subnormal, where rounding down would
// clip the largest sub-block.
uint16_t f16_covering(float value);

// The type in which a tensor runs under `--quant wanted`: its own if it is quantised already or nothing is wanted,
// else `wanted`, else the nearest type of at least as many bits whose block divides the tensor's width.
// If no block does, it keeps its own.
TensorType running_type(const Tensor& tensor, std::optional<TensorType> wanted);

}  // namespace miser::weights
