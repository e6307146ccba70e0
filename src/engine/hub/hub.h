#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/base/result.h"

// Turns what a user calls a model into files on this machine, through the Hugging Face cache.
namespace miser::hub {

struct LocalModel {
  std::string name;  // its alias, else its repository, else its file's stem or its folder's name
  std::string path;  // a folder, or a file: of a split GGUF, the first part
};

// A GGUF holds its tokenizer with its weights, so it is fetched either way.
enum class Need { tokenizer, everything };

struct Progress {
  std::string_view file;
  int64_t done = 0;   // bytes, counting those of an earlier attempt
  int64_t total = 0;  // equals `done` in a file's last report only
};
using OnProgress = std::function<void(const Progress&)>;

// `model` is [alias=] followed by a folder, a file, org/name or org/name:QUANT. What the cache holds in full is used
// without touching the network.
Result<LocalModel> resolve(std::string_view model, Need need, const OnProgress& on_progress = {});

// Like resolve, but asks the hub for its newest revision unless HF_HUB_OFFLINE is set.
Result<LocalModel> pull(std::string_view model, const OnProgress& on_progress = {});

}  // namespace miser::hub
