#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/file.h"
#include "core/base/result.h"

namespace miser::weights {

// The key-value part of a GGUF file. Getters fail, naming the key, if it is absent or of another type.
// Text is a view into the file.
class GgufMetadata {
 public:
  bool has(std::string_view key) const;
  Result<bool> flag(std::string_view key) const;
  Result<int64_t> integer(std::string_view key) const;
  Result<double> number(std::string_view key) const;
  Result<std::string_view> text(std::string_view key) const;
  Result<std::vector<int64_t>> integers(std::string_view key) const;
  Result<std::vector<float>> numbers(std::string_view key) const;
  Result<std::vector<std::string_view>> texts(std::string_view key) const;
};

}  // namespace miser::weights
