#include "engine/schedule/draft/lookup.h"

#include <algorithm>

namespace miser::schedule {
namespace {

constexpr int kLongestVote = 3;

}  // namespace

Match find_match(std::span<const api::TokenId> corpus, std::span<const api::TokenId> sequence, size_t cursor) {
  if (corpus.size() < 2) return {};
  Match best;
  int votes = 0;
  const auto scan = [&](auto from, auto to) {
    for (from = std::find(from, to, sequence.back()); from != to; from = std::find(from + 1, to, sequence.back())) {
      const auto next = static_cast<size_t>(from + 1 - corpus.begin());
      if (corpus[next] < 0) continue;
      const auto most = static_cast<int>(std::min({next, sequence.size(), size_t{kLongestMatch}}));
      int length = 1;
      while (length < most && corpus[next - 1 - length] == sequence[sequence.size() - 1 - length]) ++length;
      if (length < best.length) continue;
      if (length > best.length) {
        best = {length, next};
        votes = 1;
      } else if (corpus[next] == corpus[best.next]) {
        ++votes;
      } else {
        best.contested = true;
        // Boyer and Moore's majority vote.
        if (length <= kLongestVote && --votes < 0) {
          best.next = next;
          votes = 1;
        }
      }
    }
  };
  const auto middle = corpus.begin() + static_cast<ptrdiff_t>(std::min(cursor, corpus.size() - 1));
  scan(middle, corpus.end() - 1);
  scan(corpus.begin(), middle);
  return best;
}

}  // namespace miser::schedule
