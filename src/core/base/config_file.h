#pragma once

#include <string>
#include <vector>

#include "core/base/result.h"

namespace miser::base {

inline constexpr size_t kMaxConfigBytes = size_t{1} << 20;

struct ConfigEntry {
  std::string place;  // "miser.yaml:3"
  std::string key;
  std::vector<std::string> values;  // one, unless `is_list`
  bool is_list = false;
};

// A YAML mapping of scalars and lists of scalars, in the file's order, with any repeated keys.
Result<std::vector<ConfigEntry>> read_config_file(const std::string& path);

}  // namespace miser::base
