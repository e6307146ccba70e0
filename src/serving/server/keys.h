#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/base/result.h"
#include "core/net/http_server.h"

namespace miser::server {

inline constexpr size_t kMaxKeys = 10'000;

// The API keys. Each is a tenant, numbered from 1 in their order. Without any, every request is tenant 0.
class Keys {
 public:
  static Result<Keys> make(const std::vector<std::string>& keys);

  // From "Authorization: Bearer KEY" or "x-api-key: KEY". Its time says nothing about any key.
  Result<int> tenant_of(const net::IncomingRequest& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest digest(std::string_view key);

  std::vector<Digest> digests_;
};

// A key on each line; blank lines and those that start with # are skipped. A file without a key is an error.
Result<std::vector<std::string>> read_key_file(const std::string& path);

}  // namespace miser::server
