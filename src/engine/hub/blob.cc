#include "engine/hub/blob.h"

#include <openssl/evp.h>

#include <array>
#include <fstream>
#include <memory>
#include <vector>

namespace miser::hub {
namespace {

constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

}  // namespace

bool is_hash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Result<std::string> hash_file(const std::string& path, const Blob& blob) {
  const bool is_git = blob.hash.size() == kSha1Digits;
  const std::string prefix = is_git ? fmt::format("blob {}{}", blob.size, '\0') : "";
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  bool working = state && EVP_DigestInit_ex(state.get(), is_git ? EVP_sha1() : EVP_sha256(), nullptr) == 1 &&
                 EVP_DigestUpdate(state.get(), prefix.data(), prefix.size()) == 1;

  std::ifstream file(path, std::ios::binary);
  std::vector<char> chunk(size_t{1} << 20);
  while (working && file) {
    file.read(chunk.data(), std::ssize(chunk));
    working = EVP_DigestUpdate(state.get(), chunk.data(), static_cast<size_t>(file.gcount())) == 1;
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest = {};
  unsigned length = 0;
  if (!working || EVP_DigestFinal_ex(state.get(), digest.data(), &length) != 1) {
    return failure(ErrorKind::internal, "OpenSSL cannot compute {}", is_git ? "SHA-1" : "SHA-256");
  }
  if (!file.eof()) return invalid("cannot read {}", path);

  std::string hex;
  for (unsigned i = 0; i < length; ++i) hex += fmt::format("{:02x}", digest[i]);
  return hex;
}

}  // namespace miser::hub
