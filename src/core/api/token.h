#pragma once

#include <cstdint>

namespace miser::api {

// An index into a model's vocabulary.
using TokenId = int32_t;

struct TokenBias {
  TokenId token = 0;
  float bias = 0;
};

inline constexpr int kMaxTopLogprobs = 20;

}  // namespace miser::api
