#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>

// What a test can see and change of the shim's API calls.
namespace miser::shim {

struct Calls {
  std::map<std::string_view, int> counts;
  int64_t bytes_to_host = 0;
  std::optional<int> until_failure;  // that many calls succeed, and then one fails. Releases do not count
};
inline Calls calls;

// Memory, streams, graphs, events and cuBLAS handles that are not released yet.
inline int live_handles = 0;

inline constexpr size_t kDeviceBytes = size_t{1} << 30;

}  // namespace miser::shim
