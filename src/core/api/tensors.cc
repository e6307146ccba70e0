#include "core/api/tensors.h"

#include <fmt/format.h>

#include <array>
#include <cstring>

namespace miser::api {
namespace {

constexpr auto kDataTypes = std::to_array<std::pair<std::string_view, size_t>>({{"BOOL", 1},
                                                                                {"UINT8", 1},
                                                                                {"UINT16", 2},
                                                                                {"UINT32", 4},
                                                                                {"UINT64", 8},
                                                                                {"INT8", 1},
                                                                                {"INT16", 2},
                                                                                {"INT32", 4},
                                                                                {"INT64", 8},
                                                                                {"FP16", 2},
                                                                                {"BF16", 2},
                                                                                {"FP32", 4},
                                                                                {"FP64", 8},
                                                                                {"BYTES", 0}});

}  // namespace

std::string_view name_of(DataType type) { return kDataTypes.at(static_cast<size_t>(type)).first; }
size_t size_of(DataType type) { return kDataTypes.at(static_cast<size_t>(type)).second; }

std::optional<DataType> data_type_named(std::string_view name) {
  for (size_t i = 0; i < kDataTypes.size(); ++i) {
    if (kDataTypes[i].first == name) return static_cast<DataType>(i);
  }
  return std::nullopt;
}

std::optional<int64_t> elements_in(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kMaxElements) return std::nullopt;
  }
  return count;
}

std::string shape_text(std::span<const int64_t> shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::optional<std::vector<std::string_view>> split_strings(std::string_view data) {
  std::vector<std::string_view> elements;
  for (uint32_t size = 0; !data.empty(); data.remove_prefix(size)) {
    if (data.size() < sizeof(size)) return std::nullopt;
    std::memcpy(&size, data.data(), sizeof(size));
    data.remove_prefix(sizeof(size));
    if (data.size() < size) return std::nullopt;
    elements.push_back(data.substr(0, size));
  }
  return elements;
}

void append_element(std::string& data, std::string_view element) {
  const auto size = static_cast<uint32_t>(element.size());
  data.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(element);
}

}  // namespace miser::api
