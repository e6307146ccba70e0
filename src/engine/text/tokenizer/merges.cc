#include "engine/text/tokenizer/merges.h"

#include <algorithm>
#include <bit>

#include "engine/text/tokenizer/bounds.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

constexpr uint64_t kRankMask = (uint64_t{1} << kRankBits) - 1;
constexpr size_t kBatch = 32;  // merges whose tokens are looked up together

uint64_t pair_of(TokenId left, TokenId right) {
  return (static_cast<uint64_t>(left) << kIdBits) | static_cast<uint64_t>(right);
}

// Three spellings for each pair: left, right, and both, which lies in `joined`.
void spell_batch(std::span<const MergeText> pairs, std::string& joined, std::vector<std::string_view>& spellings) {
  joined.clear();
  for (const auto& [left, right] : pairs) joined.append(left).append(right);
  spellings.clear();
  const char* next = joined.data();
  for (const auto& [left, right] : pairs) {
    spellings.push_back(left);
    spellings.push_back(right);
    next += spellings.emplace_back(next, left.size() + right.size()).size();
  }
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
  std::vector<std::string_view> spellings;
  std::vector<TokenId> ids;
  for (size_t first = 0; first < pairs.size(); first += kBatch) {
    spell_batch(pairs.subspan(first, std::min(kBatch, pairs.size() - first)), joined, spellings);
    vocabulary.find_each(spellings, ids);
    if (const size_t at = std::ranges::find(ids, kNoToken) - ids.begin(); at < ids.size()) {
      return invalid("merge {} needs the token {}, which is not in the vocabulary", first + at / 3,
                     quote(spellings[at]));
    }
    merges.add_batch(ids);
  }
  return merges;
}

// Of two merges of one pair the later counts, as in `tokenizers`.
void Merges::add_batch(std::span<const TokenId> ids) {
  for (size_t at = 0; at < ids.size(); at += 3) __builtin_prefetch(&slots_[home_of(pair_of(ids[at], ids[at + 1]))]);
  for (size_t at = 0; at < ids.size(); at += 3) {
    token_of_rank_.push_back(ids[at + 2]);
    const uint64_t pair = pair_of(ids[at], ids[at + 1]);
    slots_[slot_of(pair)] = (pair << kRankBits) | token_of_rank_.size();
  }
}

Merges Merges::scored(std::span<const float> scores) {
  Merges merges;
  merges.rank_of_token_.reserve(scores.size());
  for (const float score : scores) merges.rank_of_token_.push_back(rank_of_score(score));
  return merges;
}

Merge Merges::find(TokenId left, TokenId right, const Vocabulary& vocabulary, std::string& joined) const {
  if (slots_.empty()) {
    joined.clear();
    const TokenId token = vocabulary.find(joined.append(vocabulary[left]).append(vocabulary[right]));
    return token == kNoToken ? Merge() : Merge{rank_of_token_[token], token};
  }
  const uint64_t slot = slots_[slot_of(pair_of(left, right))];
  if (slot == 0) return {};
  const auto rank = static_cast<uint32_t>(slot & kRankMask) - 1;
  return {rank, token_of_rank_[rank]};
}

std::vector<Merges::Pair> Merges::pairs() const {
  std::vector<Pair> pairs(token_of_rank_.size(), {kNoToken, kNoToken, kNoToken});
  for (const uint64_t slot : slots_) {
    if (slot == 0) continue;
    const uint64_t rank = (slot & kRankMask) - 1;
    const uint64_t pair = slot >> kRankBits;
    pairs[rank] = {static_cast<TokenId>(pair >> kIdBits), static_cast<TokenId>(pair % (uint64_t{1} << kIdBits)),
                   token_of_rank_[rank]};
  }
  std::erase_if(pairs, [](const Pair& pair) { return pair.joined == kNoToken; });
  return pairs;
}

size_t Merges::home_of(uint64_t pair) const {
  return (pair * 0x9E3779B97F4A7C15) >> std::countl_zero(slots_.size() - 1);
}

// The slot that holds the pair, or else the empty one where it belongs.
size_t Merges::slot_of(uint64_t pair) const {
  const size_t mask = slots_.size() - 1;
  size_t at = home_of(pair);
  while (slots_[at] != 0 && slots_[at] >> kRankBits != pair) at = (at + 1) & mask;
  return at;
}

}  // namespace miser::text::tokenizer
