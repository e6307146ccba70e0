#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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
  i32 = 26,  // these two hold token ids, never weights, and are not among all_types()
  i64 = 27,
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
  int64_t matrices = 1;                    // for writing: the rows form this many matrices, such as a layer's experts

  const std::byte* row(int64_t index) const { return bytes.data() + index * row_bytes(type, cols); }
};

// The tensors of a checkpoint, and the mappings that they lie in.
struct TensorSet {
  std::vector<std::shared_ptr<const base::MappedFile>> files;
  std::map<std::string, Tensor, std::less<>> by_name;

  // Checks the shape, outermost dimension first, and that the tensor fits in `data` from `offset` on.
  // `data` is a part of the last of `files`.
  Result<const Tensor*> add(std::string_view name, TensorType type, std::span<const uint64_t> shape,
                            std::span<const std::byte> data, uint64_t offset);
  // Fails if two tensors share bytes.
  Status check_disjoint() const;
};

// Maps a file of weights. Says so if it is only git-LFS's pointer to one.
Result<std::shared_ptr<const base::MappedFile>> map_weights(const std::string& path);

// A name from a file, quoted, escaped and cut short for an error message.
std::string in_quotes(std::string_view name);

}  // namespace miser::weights
