#include "engine/text/tokenizer/merges.h"

#include <bit>

#include "engine/text/tokenizer/bounds.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

constexpr uint64_t kRankMask = (uint64_t{1} << kRankBits) - 1;

uint64_t pair_of(TokenId left, TokenId right) {
  return (static_cast<uint64_t>(left) << kIdBits) | static_cast<uint64_t>(right);
}

TokenId find_joined(std::string_view left, std::string_view right, const Vocabulary& vocabulary, std::string& joined) {
  joined.clear();
  joined += left;
  joined += right;
  return vocabulary.find(joined);
}

// Orders as the negated scores do.
uint32_t rank_of_score(float score) {
  const auto bits = std::bit_cast<uint32_t>(score == 0 ? 0.0F : score);
  return (bits >> 31) != 0 ? bits : 0x7FFFFFFF - bits;
}

}  // namespace

Result<MergeText> split_merge(std::string_view line) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) return invalid("the merge {} is not two tokens and a space", quote(line));
  return MergeText(line.substr(0, space), line.substr(space + 1));
}

Result<Merges> Merges::listed(std::span<const MergeText> pairs, const Vocabulary& vocabulary) {
  if (pairs.size() > kMaxMerges) return invalid("{} merges are more than the limit of {}", pairs.size(), kMaxMerges);
  Merges merges;
  merges.slots_.resize(std::bit_ceil(pairs.size() * 3 / 2 + 2));
  merges.token_of_rank_.reserve(pairs.size());
  std::string joined;
  for (const auto& [left_text, right_text] : pairs) {
    const TokenId left = vocabulary.find(left_text);
    const TokenId right = vocabulary.find(right_text);
    const TokenId token = find_joined(left_text, right_text, vocabulary, joined);
    if (left == kNoToken || right == kNoToken || token == kNoToken) {
      const std::string_view missing = left == kNoToken ? left_text : right == kNoToken ? right_text : joined;
      return invalid("merge {} needs the token {}, which is not in the vocabulary", merges.token_of_rank_.size(),
                     quote(missing));
    }
    merges.token_of_rank_.push_back(token);
    const uint64_t pair = pair_of(left, right);
    merges.slots_[merges.slot_of(pair)] = (pair << kRankBits) | merges.token_of_rank_.size();
  }
  return merges;
}

Merges Merges::scored(std::span<const float> scores) {
  Merges merges;
  merges.rank_of_token_.reserve(scores.size());
  for (const float score : scores) merges.rank_of_token_.push_back(rank_of_score(score));
  return merges;
}

Merge Merges::find(TokenId left, TokenId right, const Vocabulary& vocabulary, std::string& joined) const {
  if (slots_.empty()) {
    const TokenId token = find_joined(vocabulary[left], vocabulary[right], vocabulary, joined);
    return token == kNoToken ? Merge() : Merge{rank_of_token_[token], token};
  }
  const uint64_t slot = slots_[slot_of(pair_of(left, right))];
  if (slot == 0) return {};
  const auto rank = static_cast<uint32_t>(slot & kRankMask) - 1;
  return {rank, token_of_rank_[rank]};
}

// The slot that holds the pair, or else the empty one where it belongs.
size_t Merges::slot_of(uint64_t pair) const {
  const size_t mask = slots_.size() - 1;
  size_t at = (pair * 0x9E3779B97F4A7C15) >> std::countl_zero(mask);
  while (slots_[at] != 0 && slots_[at] >> kRankBits != pair) at = (at + 1) & mask;
  return at;
}

}  // namespace miser::text::tokenizer
