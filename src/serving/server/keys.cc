#include "serving/server/keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <set>

#include "core/base/file.h"
#include "core/base/words.h"

namespace miser::server {
namespace {

bool fits_a_header(std::string_view key) {
  return !key.empty() && std::ranges::all_of(key, [](char c) { return c > ' ' && c <= '~'; });
}

}  // namespace

Keys::Digest Keys::digest(std::string_view key) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data());
  return digest;
}

Result<Keys> Keys::make(const std::vector<std::string>& keys) {
  if (keys.size() > kMaxKeys)
    return failure(ErrorKind::usage, "there are {} API keys; the most is {}", keys.size(), kMaxKeys);
  Keys made;
  std::set<std::string_view> seen;
  for (const std::string& key : keys) {
    const size_t number = made.digests_.size() + 1;
    if (!fits_a_header(key)) {
      return failure(ErrorKind::usage, "API key {} must be visible ASCII characters, without spaces", number);
    }
    if (!seen.insert(key).second) return failure(ErrorKind::usage, "API key {} repeats an earlier one", number);
    made.digests_.push_back(digest(key));
  }
  return made;
}

Result<int> Keys::tenant_of(const net::IncomingRequest& request) const {
  if (digests_.empty()) return 0;
  constexpr std::string_view kScheme = "bearer ";
  std::string_view key;
  if (const std::string* value = request.header("x-api-key")) key = *value;
  if (const std::string* value = request.header("authorization")) {
    if (base::lower_case(value->substr(0, kScheme.size())) == kScheme)
      key = std::string_view(*value).substr(kScheme.size());
  }
  const Digest given = digest(base::trimmed(key));
  int tenant = 0;
  for (int i = 0; i < std::ssize(digests_); ++i) {
    tenant |= (i + 1) * static_cast<int>(CRYPTO_memcmp(given.data(), digests_[i].data(), given.size()) == 0);
  }
  if (tenant > 0) return tenant;
  return Error{
      ErrorKind::invalid,
      key.empty() ? "this server needs an API key, sent as \"Authorization: Bearer KEY\"" : "the API key is wrong", "",
      "invalid_api_key"};
}

Result<std::vector<std::string>> read_key_file(const std::string& path) {
  MISER_ASSIGN(const std::string text, base::read_text_file(path));
  std::vector<std::string> keys = base::split(text, '\n');
  std::erase_if(keys, [](const std::string& line) { return line.starts_with('#'); });
  if (keys.empty()) return invalid("{} holds no API key", path);
  return keys;
}

}  // namespace miser::server
