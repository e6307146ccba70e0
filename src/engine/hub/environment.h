#pragma once

#include <chrono>
#include <string>

#include "core/base/result.h"

// The HF_* variables, read as the Python client reads them.
namespace miser::hub {

// Needed by every start, with or without the network.
struct CacheOptions {
  std::string folder;
  bool offline = false;
  bool symlinks = true;
};
Result<CacheOptions> cache_options();

struct RemoteOptions {
  std::string endpoint;  // without a final slash
  std::string origin;
  std::string token;  // may be empty
  std::chrono::seconds metadata_patience{};
  std::chrono::seconds download_patience{};
};
Result<RemoteOptions> remote_options();

// Replaces a leading "~/" with the home folder.
std::string expand_home(const std::string& path);

}  // namespace miser::hub
