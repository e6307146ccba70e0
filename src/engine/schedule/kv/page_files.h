#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "core/base/result.h"

namespace miser::schedule {

// The folder of the prefix cache on disk, with a file for each page. It stays within a size by deleting the files that
// were used longest ago. Any thread may use it, and several processes may share the folder. Every call may wait for
// the disk.
class PageFiles {
 public:
  using Time = std::chrono::system_clock::time_point;

  struct Key {
    std::array<unsigned char, 32> prefix{};  // a SHA-256 of all that decides the page's bytes
    int group = 0;
  };

  // Creates the folder if need be, and fails if it cannot be written.
  static Result<std::shared_ptr<PageFiles>> open(const std::string& folder, int64_t most_bytes);

  bool has(const Key& key) const;
  // Marks the file as used at that time. False if it is not there.
  bool touch(const Key& key, Time used) const;

  // A file that is damaged, or is not this user's page of this key and size, is an error, and is deleted.
  Status read(const Key& key, std::span<std::byte> page) const;
  // The file appears whole or not at all. False if only files that were used later could make room for it.
  Result<bool> write(const Key& key, std::span<const std::byte> page, Time used);

 private:
  PageFiles(std::string folder, int64_t most_bytes) : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  std::string path_of(const Key& key) const;
  Status make_room(int64_t bytes, Time used);

  const std::string folder_;
  const int64_t most_bytes_;
  std::mutex writing_;
  int64_t room_ = 0;  // that may be written before the folder is listed again
};

}  // namespace miser::schedule
