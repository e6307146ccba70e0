#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/api/token.h"
#include "engine/schedule/draft/draft_model.h"
#include "engine/schedule/draft/draft_scorer.h"
#include "engine/schedule/draft/layer_drafter.h"

namespace miser::schedule {

inline constexpr int kLongestMatch = 16;

// A place in a corpus that the end of a sequence has been before.
struct Match {
  int length = 0;          // of the common suffix, up to kLongestMatch; 0 if not even the last token occurs
  size_t next = 0;         // where the corpus goes on
  bool contested = false;  // an equally long match goes on differently
};

// Of equally long matches, short ones vote on the next token. Among long ones it takes the first from `cursor` on,
// since a copy goes forwards. A plain scan needs no index, and takes microseconds where a step takes milliseconds.
// Negative tokens in the corpus separate texts.
Match find_match(std::span<const api::TokenId> corpus, std::span<const api::TokenId> sequence, size_t cursor);

inline constexpr size_t kHistoryTokens = 32'768;  // of each scope's latest replies
inline constexpr size_t kHistories = 256;         // the scope that was used longest ago is forgotten

// Proposes drafts for speculative decoding: by n-gram lookup in a sequence's own tokens, in its request's prediction
// or in earlier replies of its scope, or with a draft model. It shares nothing with Scheduler::add(), so the two may
// run at once.
class Speculator {
 public:
  // The model, if there is one, must outlive this.
  explicit Speculator(DraftModel* model = nullptr) : model_(model) {}

  // For when there is no draft model. It must outlive this.
  void use_layers(LayerDrafter* layers) { layers_ = layers; }

  using Tokens = std::vector<api::TokenId>;

  // The texts to draft from. Both texts follow the end of the prompt, so that a reply's start matches theirs.
  struct Sources {
    std::string scope;  // whose history it reads and joins; empty for none
    Tokens reply;
    std::shared_ptr<const Tokens> prediction;
  };
  static Sources sources(const Job& job, std::span<const api::TokenId> prediction, bool with_history);

  // A sequence that is not added gets no drafts.
  void add(api::SequenceId id, Sources sources) {
    entries_.emplace(id, Entry{std::move(sources), DraftScorer(rates_)});
  }
  void propose(std::span<Sequence* const> sequences, const LatencyModel& latency);
  void observe(api::SequenceId id, api::TokenId real);
  void end(api::SequenceId id);

  bool drafted_from_prediction(api::SequenceId id) const;

 private:
  static constexpr size_t kCorpora = 3;  // the sources before DraftSource::model

  struct Entry : Sources {
    DraftScorer scorer;
    std::array<size_t, kCorpora> cursors{};
  };
  struct History {
    std::string scope;
    Tokens tokens;
  };

  void look_up(Sequence& sequence, Entry& entry);
  std::list<History>::iterator history_of(const std::string& scope);
  void remember(const Entry& entry);

  DraftModel* model_;
  AcceptanceRates rates_;
  std::unordered_map<api::SequenceId, Entry> entries_;
  std::list<History> histories_;  // the latest first
  std::vector<DraftModel::Target> targets_;
  LayerDrafter* layers_ = nullptr;
};

}  // namespace miser::schedule
