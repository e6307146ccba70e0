#pragma once

#include <cstddef>

namespace miser::text::tokenizer {

// Two ids and a merge's rank fit in 64 bits.
inline constexpr int kIdBits = 21;
inline constexpr int kRankBits = 22;
inline constexpr int kMaxTokens = (1 << kIdBits) - 1;
inline constexpr int kMaxMerges = (1 << kRankBits) - 1;
inline constexpr size_t kMaxTokenBytes = 16 << 10;
inline constexpr size_t kMaxVocabularyBytes = size_t{1} << 30;

inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
// What normalizers and pre-tokenizers may make of a text. Positions in it fit in 32 bits.
inline constexpr size_t kMaxRewrittenBytes = size_t{256} << 20;

}  // namespace miser::text::tokenizer
