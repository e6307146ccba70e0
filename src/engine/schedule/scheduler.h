#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/api/step.h"
#include "core/base/time.h"
#include "engine/schedule/page_pool.h"

namespace miser::schedule {

struct Options {
  int max_sequences = 64;  // that run at once; the executor's limits may lower it
  int prompt_chunk = 64;   // prompt tokens in a step that also decodes
  std::vector<api::TokenId> stop_tokens;
};

// One sequence to generate.
struct Job {
  std::vector<api::TokenId> prompt;
  int max_tokens = 1;
  api::Sampling sampling;
};

enum class Ending { none, stop_token, length, failed };

// A sequence sampled a token. After an ending the scheduler has forgotten the sequence.
struct Progress {
  api::SequenceId id{};
  const api::Sampled* sampled = nullptr;  // points into the committed result
  Ending ending = Ending::none;
  base::TimePoint scheduled;  // the start of the sequence's first step
};

// Decides what each step computes. A sequence has known tokens and computed tokens, and a step spends its rows on
// closing the gap: one row for each stream that is decoding, and then chunks of prompts in order of arrival.
// For one thread. While the set of running sequences stays the same, plan() and commit() allocate nothing.
class Scheduler {
 public:
  Scheduler(const api::ExecutorLimits& limits, Options options);

  // The most tokens in a sequence, prompt and reply: the executor's context, or less if the pages cannot hold that.
  int context() const { return context_; }
  int max_running() const { return max_running_; }

  // False if the job can never run: its prompt is empty or leaves no room for a token.
  [[nodiscard]] bool add(api::SequenceId id, Job job);

  // Forgets a sequence and frees its pages; false if it has ended. Not between plan() and commit().
  bool cancel(api::SequenceId id);

  // Empty only when idle(). Valid until commit(), which must come before the next plan().
  const api::StepPlan& plan(base::TimePoint now);

  // Valid until the next plan().
  std::span<const Progress> commit(const api::StepResult& result);

  bool idle() const { return sequences_.empty(); }
  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int64_t preemptions() const { return preemptions_; }
  const PagePool& pool() const { return pool_; }

  // Whether the pages and the queues add up. Slow: for tests.
  bool audit() const;

 private:
  struct Sequence {
    api::SequenceId id{};
    std::vector<api::TokenId> tokens;
    int prompt_tokens = 0;
    int computed = 0;
    int limit = 0;  // it ends on knowing this many tokens; the last is never computed
    api::Sampling sampling;
    PageLease lease;
    bool running = false;
    base::TimePoint scheduled = base::TimePoint::max();

    int known() const { return static_cast<int>(tokens.size()); }
    bool decoding() const { return known() > prompt_tokens && computed == known() - 1; }
  };
  using Queue = std::list<Sequence>;

  void plan_decodes();
  void plan_prompts(int budget, base::TimePoint now);
  int plan_rows(Sequence& sequence, int budget);
  bool admit_next(base::TimePoint now);
  bool has_room_for(const Sequence& candidate) const;
  void preempt_youngest();
  Ending append(Sequence& sequence, api::TokenId token) const;

  Options options_;
  PagePool pool_;
  int context_;
  int step_tokens_;
  int max_running_;

  // Both are in order of arrival, and every running sequence is older than every waiting one.
  Queue running_;
  Queue waiting_;
  std::unordered_map<api::SequenceId, Queue::iterator> sequences_;

  api::StepPlan plan_;
  std::vector<Sequence*> planned_;  // beside plan_.sequences
  std::vector<Progress> progress_;
  int64_t preemptions_ = 0;
};

}  // namespace miser::schedule
