#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/base/file.h"

namespace miser::weights {

// The values are GGUF's.
enum class TensorType : uint32_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq4_nl = 20,
  iq4_xs = 23,
  bf16 = 30,
};

struct TypeFacts {
  TensorType type;
  std::string_view name;  // in lower case
  int block_weights;      // 1, 32 or 256
  int block_bytes;
};

std::span<const TypeFacts> all_types();
const TypeFacts& facts(TensorType type);
std::optional<TensorType> type_named(std::string_view name);

inline bool is_quantized(TensorType type) { return facts(type).block_weights > 1; }
inline int64_t row_bytes(TensorType type, int64_t cols) {
  return cols / facts(type).block_weights * facts(type).block_bytes;
}

// A view of a row-major tensor whose size has been checked. Its bytes may have any alignment.
struct Tensor {
  std::string name;
  TensorType type = TensorType::f32;
  int64_t rows = 0;  // the product of all dimensions but the last
  int64_t cols = 0;  // a multiple of the type's block
  std::span<const std::byte> bytes;
  const base::MappedFile* file = nullptr;  // where the bytes lie, if in a file

  const std::byte* row(int64_t index) const { return bytes.data() + index * row_bytes(type, cols); }
};

}  // namespace miser::weights
