#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "core/base/result.h"

namespace miser::base {

inline constexpr size_t kMaxTextFileBytes = size_t{256} << 20;

// The whole file, without a leading UTF-8 byte-order mark. Errors name the path; a missing file is `not_found`.
Result<std::string> read_text_file(const std::string& path);

// The file appears whole or not at all.
Status write_file(const std::string& path, std::string_view content);

// A read-only mapping of a whole file.
class MappedFile {
 public:
  static Result<MappedFile> open(const std::string& path);

  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }

  // Takes the whole pages of `part` out of this process's memory. They stay readable.
  void release(std::span<const std::byte> part) const;

 private:
  explicit MappedFile(std::span<const std::byte> bytes) : bytes_(bytes) {}

  std::span<const std::byte> bytes_;
};

}  // namespace miser::base
