#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/api/account.h"
#include "core/base/result.h"
#include "core/net/http_server.h"

namespace miser::server {

inline constexpr size_t kMaxKeys = 10'000;

// The API keys. Each is a tenant, numbered from 1 in the order in which they first came. For any thread.
class Keys {
 public:
  using Account = std::shared_ptr<const api::Account>;

  // Each is "KEY [name=N] [regions=A|B] [requests=N/TIME] [tokens=N/TIME]". An error changes nothing.
  Result<std::vector<Account>> replace(const std::vector<std::string>& entries);

  // From "Authorization: Bearer KEY" or "x-api-key: KEY"; null if there are no keys. The time that it takes tells
  // nothing about a key.
  Result<Account> account_of(const net::IncomingRequest& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest digest(std::string_view key);

  mutable std::mutex mutex_;
  std::map<Digest, Account> accounts_;
  std::map<Digest, int> tenants_;  // a number is never given to another key, which would inherit its caches
};

// What replace() would make of them, without tenants.
Result<std::vector<Keys::Account>> check_keys(const std::vector<std::string>& entries);

// A key on each line; blank lines and those that start with # are skipped. A file without a key is an error.
Result<std::vector<std::string>> read_key_file(const std::string& path);

}  // namespace miser::server
