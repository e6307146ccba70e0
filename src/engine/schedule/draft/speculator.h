#pragma once

#include <list>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/schedule/draft/draft_model.h"
#include "engine/schedule/draft/guesser.h"

namespace miser::schedule {

inline constexpr size_t kHistoryTokens = 32'768;  // of each scope's latest replies
inline constexpr size_t kHistories = 256;         // the scope that was used longest ago is forgotten

// Guesses how streams go on: from their own tokens, from a request's prediction, from earlier replies in their scope,
// or with a draft model. It shares nothing with Scheduler::add(), so the two may run at once.
class Speculator {
 public:
  // The model, if there is one, must outlive this.
  explicit Speculator(DraftModel* model = nullptr) : model_(model) {}

  using Tokens = std::vector<api::TokenId>;

  // What it needs to know of a job. Both texts follow the end of the prompt, so that a reply's start matches theirs.
  struct Brief {
    std::string scope;  // whose history it reads and joins; empty for none
    Tokens reply;
    std::shared_ptr<const Tokens> prediction;
  };
  static Brief brief(const Job& job, std::span<const api::TokenId> prediction, bool with_history);

  // A sequence that is not added gets no guesses.
  void add(api::SequenceId id, Brief brief) { entries_.emplace(id, Entry{std::move(brief), Guesser(odds_)}); }
  void guess(std::span<Sequence* const> streams, const Pace& pace);
  void mark(api::SequenceId id, api::TokenId real);
  void end(api::SequenceId id);

  bool guessed_from_prediction(api::SequenceId id) const;

 private:
  static constexpr size_t kCorpora = 3;  // the sources before Source::model

  struct Entry : Brief {
    Guesser guesser;
    std::array<size_t, kCorpora> cursors{};
  };
  struct History {
    std::string scope;
    Tokens tokens;
  };

  void look_up(Sequence& stream, Entry& entry);
  std::list<History>::iterator history_of(const std::string& scope);
  void remember(const Entry& entry);

  DraftModel* model_;
  Odds odds_;
  std::unordered_map<api::SequenceId, Entry> entries_;
  std::list<History> histories_;  // the latest first
  std::vector<DraftModel::Client> clients_;
};

}  // namespace miser::schedule
