#include "engine/text/tokenizer/character_map.h"

#include <openssl/evp.h>

#include <cstring>

#include "engine/text/utf8.h"

namespace miser::text::tokenizer {

Result<CharacterMap> CharacterMap::parse(std::string_view base64) {
  std::string bytes(base64.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                   reinterpret_cast<const uint8_t*>(base64.data()), static_cast<int>(base64.size()));
  uint32_t trie_bytes = 0;
  if (size < int{sizeof(trie_bytes)}) return invalid("precompiled_charsmap is not base64");
  std::memcpy(&trie_bytes, bytes.data(), sizeof(trie_bytes));
  if (trie_bytes > size - sizeof(trie_bytes)) return invalid("precompiled_charsmap is cut short");
  CharacterMap map;
  map.units_.resize(trie_bytes / sizeof(uint32_t) + 1);
  std::memcpy(map.units_.data(), bytes.data() + sizeof(trie_bytes), trie_bytes);
  map.replacements_.assign(bytes.begin() + sizeof(trie_bytes) + trie_bytes, bytes.begin() + size);
  if (!check_utf8(map.replacements_).ok()) return invalid("precompiled_charsmap has text that is not UTF-8");
  return map;
}

std::optional<std::string_view> CharacterMap::replacement(std::string_view text) const {
  const auto offset = [](uint32_t bits) { return (bits >> 10) << ((bits & 0x200) >> 6); };
  size_t at = offset(unit(0));
  for (const uint8_t byte : text) {
    const uint32_t bits = unit(at ^= byte);
    if (byte == 0 || (bits & 0x800000FF) != byte) break;
    at ^= offset(bits);
    if ((bits & 0x100) == 0) continue;
    const size_t start = unit(at) & 0x7FFFFFFF;
    if (start >= replacements_.size() || (replacements_[start] & 0xC0) == 0x80) break;
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

}  // namespace miser::text::tokenizer
