#pragma once

#include <cstdint>
#include <string>

#include "core/base/result.h"
#include "engine/weights/tensor.h"

namespace miser::weights {

inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;  // the format's own limit

Result<TensorSet> read_safetensors(const std::string& path);

// The shards that a model.safetensors.index.json names, which lie beside it.
Result<TensorSet> read_sharded_safetensors(const std::string& index_path);

}  // namespace miser::weights
