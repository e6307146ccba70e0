#include "engine/text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

#include "engine/text/tokenizer/bounds.h"

namespace miser::text::tokenizer {
namespace {

constexpr uint32_t kIdMask = (1U << kIdBits) - 1;

size_t hash_of(std::string_view spelling) { return std::hash<std::string_view>()(spelling); }
uint32_t tag_of(size_t hash) { return static_cast<uint32_t>(hash >> 32) & ~kIdMask; }
TokenId id_in(uint32_t slot) { return static_cast<TokenId>(slot & kIdMask) - 1; }

}  // namespace

Vocabulary::Vocabulary(std::span<const std::string_view> spellings) : slots_(std::bit_ceil(2 * spellings.size() + 1)) {
  for (const std::string_view spelling : spellings) {
    spellings_.push_back(spelling);
    if (spelling.empty()) continue;
    const size_t hash = hash_of(spelling);
    uint32_t& slot = slots_[slot_of(spelling, hash)];
    if (slot == 0) slot = tag_of(hash) | static_cast<uint32_t>(size());
  }
}

TokenId Vocabulary::find(std::string_view spelling) const {
  return id_in(slots_[slot_of(spelling, hash_of(spelling))]);
}

// The slot that holds the spelling, or else the empty one where it belongs.
size_t Vocabulary::slot_of(std::string_view spelling, size_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t at = hash & mask;; at = (at + 1) & mask) {
    const uint32_t slot = slots_[at];
    if (slot == 0 || ((slot & ~kIdMask) == tag_of(hash) && spellings_[id_in(slot)] == spelling)) return at;
  }
}

}  // namespace miser::text::tokenizer
