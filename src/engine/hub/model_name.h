#pragma once

#include <string>
#include <string_view>

#include "core/base/result.h"

namespace miser::hub {

// What a MODEL argument stands for: either `path` or `repository` is set.
struct ModelName {
  std::string name;
  std::string path;        // exists
  std::string repository;  // "org/name"
  std::string tag;         // picks a GGUF in the repository; may be empty
};

// A path that exists wins over a repository of the same spelling.
Result<ModelName> parse_model_name(std::string_view model);

}  // namespace miser::hub
