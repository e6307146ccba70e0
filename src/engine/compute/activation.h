#pragma once

namespace miser::compute {

// What a gate goes through.
enum class Activation { silu, gelu_tanh, sigmoid };

}  // namespace miser::compute
