#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/base/result.h"

namespace miser::hub {

// One file's content, as the hub describes it.
struct Blob {
  std::string hash;  // SHA-256 of a large file, or Git's SHA-1 of a small one; passes is_hash
  int64_t size = 0;
};

// Whether it is 40 or 64 lower-case hexadecimal digits, and so safe in a path.
bool is_hash(std::string_view text);

// The file's hash, of the same kind as `blob`'s.
Result<std::string> hash_file(const std::string& path, const Blob& blob);

}  // namespace miser::hub
