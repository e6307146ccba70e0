#include "engine/schedule/draft/speculator.h"

#include <algorithm>

namespace miser::schedule {
namespace {

constexpr int kLongestVote = 3;

constexpr api::TokenId kSeparator = -1;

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

Speculator::Sources Speculator::sources(const Job& job, std::span<const api::TokenId> prediction, bool with_history) {
  const auto lead = std::span(job.prompt).last(std::min<size_t>(job.prompt.size(), kLongestMatch));
  Tokens predicted(prediction.empty() ? lead.end() : lead.begin(), lead.end());
  predicted.insert(predicted.end(), prediction.begin(), prediction.end());
  return {
      with_history ? job.scope : "", {lead.begin(), lead.end()}, std::make_shared<const Tokens>(std::move(predicted))};
}

void Speculator::propose(std::span<Sequence* const> sequences, const LatencyModel& latency) {
  StepShape step;
  Seconds gap = kNoLimit;
  targets_.clear();
  for (Sequence* const sequence : sequences) {
    step = step.with(sequence->num_computed(), sequence->num_tokens(), 1);
    gap = std::min(gap, sequence->gap_target);
    const auto found = entries_.find(sequence->id());
    if (found == entries_.end()) continue;
    DraftScorer& scorer = found->second.scorer;
    look_up(*sequence, found->second);
    // A lookup costs nothing, so it stands unless the model is clearly likelier to be right.
    const bool weak = sequence->draft.size == 0 || sequence->draft.chances[0] < 0.9F * scorer.chance_of_sample();
    if (weak) targets_.push_back({sequence, &scorer});
  }
  if (model_ != nullptr && !targets_.empty()) model_->propose(targets_, step, gap, latency);
  if (layers_ != nullptr && !targets_.empty()) layers_->propose(targets_, step, gap, latency);
}

void Speculator::look_up(Sequence& sequence, Entry& entry) {
  const auto history = history_of(entry.scope);
  const std::span<const api::TokenId> tokens = sequence.first(sequence.num_tokens());
  const std::array<std::span<const api::TokenId>, kCorpora> corpora = {
      tokens, *entry.prediction, history == histories_.end() ? std::span<const api::TokenId>() : history->tokens};
  Match best;
  size_t source = 0;
  float best_chance = 0;
  for (size_t i = 0; i < kCorpora; ++i) {
    const Match match = find_match(corpora[i], tokens, entry.cursors[i]);
    if (match.length == 0) continue;
    if (match.length > 2) entry.cursors[i] = match.next - 1;
    const float chance = entry.scorer.chance_of_match(static_cast<DraftSource>(i), match.length, match.contested);
    if (chance > best_chance) std::tie(best, source, best_chance) = std::tuple(match, i, chance);
  }

  Draft& draft = sequence.draft;
  entry.scorer.begin(draft, static_cast<DraftSource>(source));
  const auto rest = corpora[source].subspan(best.next);
  for (size_t i = 0; i < api::kMaxDraftTokens && best.length > 0; ++i) {
    // A match near the end of its own sequence is a loop, which goes on with what was just drafted.
    if (i >= rest.size() ? source != 0 : rest[i] == kSeparator) break;
    entry.scorer.add_match(draft, rest[i % rest.size()], best.length + draft.size, best.contested && i == 0);
  }
}

void Speculator::observe(api::SequenceId id, api::TokenId real) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  found->second.scorer.observe(real);
  found->second.reply.push_back(real);
}

bool Speculator::drafted_from_prediction(api::SequenceId id) const {
  const auto found = entries_.find(id);
  return found != entries_.end() && found->second.scorer.source() == DraftSource::prediction;
}

void Speculator::end(api::SequenceId id) {
  const auto entry = entries_.extract(id);
  if (entry && !entry.mapped().scope.empty()) remember(entry.mapped());
  if (model_ != nullptr) model_->forget(id);
  if (layers_ != nullptr) layers_->forget(id);
}

std::list<Speculator::History>::iterator Speculator::history_of(const std::string& scope) {
  return std::ranges::find(histories_, scope, &History::scope);
}

void Speculator::remember(const Entry& entry) {
  auto history = history_of(entry.scope);
  if (history == histories_.end()) history = histories_.insert(history, {entry.scope});
  histories_.splice(histories_.begin(), histories_, history);
  if (histories_.size() > kHistories) histories_.pop_back();

  Tokens& tokens = history->tokens;
  tokens.insert(tokens.end(), entry.reply.begin(), entry.reply.end());
  tokens.push_back(kSeparator);
  if (tokens.size() > kHistoryTokens) tokens.erase(tokens.begin(), tokens.end() - kHistoryTokens * 3 / 4);
}

}  // namespace miser::schedule
