#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/api/step.h"
#include "core/base/time.h"
#include "engine/schedule/planner.h"

namespace miser::schedule {

enum class Ending { none, stop_token, length, failed, all_pooled };

// One output of a step: a sampled token, the score of a prompt's token, or a pooled vector. After an ending the
// scheduler has forgotten the job.
struct SequenceOutput {
  api::SequenceId id{};
  const api::Sampled* sampled = nullptr;  // points into the committed result
  Ending ending = Ending::none;
  base::TimePoint scheduled;  // the start of the job's first step
  int cached = 0;             // of the sequence's prompt tokens
  int drafts = 0;             // that the step verified; only with the sequence's first token of the step
  bool was_drafted = false;
  bool is_prompt_score = false;
  std::span<const float> pooled;  // in place of `sampled`
  int input = 0;                  // which of the job's inputs was pooled
};

// Continuous batching with chunked prefill, as a state machine. The caller repeats
//
//   executor.run(scheduler.plan(now), result);
//   for (const SequenceOutput& output : scheduler.commit(result, now)) deliver(output);
//
// and may add() jobs at any time. Time is an argument, so tests and the tuner run it on a virtual clock. It is for one
// thread at a time. While the same sequences are in decode, plan() and commit() allocate nothing.
//
//   Sequence      a run of tokens and its counters
//   PrefillQueue  the order of prompts, and admission by forecast
//   RunningSet    slots, KV pages and the choice of whom to preempt
//   Planner       fills one step
//   LatencyModel  says how long a step may take, and how long work will
class Scheduler {
 public:
  // `cost` comes from the warm-up. Every committed step corrects it.
  Scheduler(const api::ExecutorLimits& limits, Options options, const StepCost& cost = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  // The most tokens in a sequence, prompt and reply: the executor's context, or less if the pages cannot hold that.
  int context() const { return context_; }
  int max_running() const { return running_.max_running(); }

  // At any time, also while a step runs. A job of the scope PrefixTree::kPinned keeps its prompt's pages for good. It
  // must have the scheduler to itself, and is too long if it would leave less than a context's worth of pages.
  [[nodiscard]] std::optional<Refusal> add(api::SequenceId id, Job job, base::TimePoint now,
                                           const Contention& contention = {});

  // After a refusal: if the scheduler is idle and has not timed a step lately, adds a short job whose steps show how
  // fast the machine is now. Its outputs are of no use. Returns whether it did.
  bool probe(api::SequenceId id, base::TimePoint now);

  // A paused sequence keeps its slot and pages, but is in no step. It must not be in the step in progress.
  void set_paused(api::SequenceId id, bool paused);

  // Forgets a job and gives up its pages; false if it has ended. Not between plan() and commit().
  bool cancel(api::SequenceId id);

  // The decodes whose `draft` the next step might use: none while prompts wait, or while a row costs too much.
  // Valid until the next cancel() or plan(). Only `draft` may be changed.
  std::span<Sequence* const> sequences_to_draft();

  // Empty only when idle(), or while a sequence is paused or a page is lent. Valid until commit(), which must come
  // before the next plan(). It carries `interrupt` if the step may be cut short.
  const api::StepPlan& plan(base::TimePoint now, const std::atomic<bool>* interrupt = nullptr);

  // These three are for between plan() and commit().
  base::Standing standing() const;  // the best in the step
  bool should_interrupt_for(api::SequenceId id, base::TimePoint now) const;
  void limit_drafts(api::SequenceId id, int most);  // once the step has run: accept at most this many

  // Valid until the next plan(). An interrupted step yields nothing, and its rows are planned again.
  std::span<const SequenceOutput> commit(const api::StepResult& result, base::TimePoint now);

  bool idle() const { return groups_.empty(); }
  Urgency urgency(base::TimePoint now) const;  // of its most urgent sequence
  bool has_several_owners() const;             // among the running sequences
  bool outranks_running(api::SequenceId id) const;
  bool started(api::SequenceId id) const { return groups_.at(id).started(); }
  int running() const { return static_cast<int>(running_.sequences().size()); }
  int waiting() const;  // sequences and inputs
  int64_t preemptions() const { return planner_.preemptions(); }
  const PagePool& pool() const { return running_.pool(); }
  const LatencyModel& latency() const { return latency_; }

  // How many tokens of its prompt the prefix cache has now.
  int cached_tokens(const Job& job) { return running_.cached_tokens(job, job.prompt); }

  // These two are for a DiskCache. `call` gets each sequence just before it gives up its pages.
  PagePool& pool() { return running_.pool(); }
  void on_stop(std::function<void(const Sequence&)> call) { running_.on_stop(std::move(call)); }

  // Whether the pages and the queues add up. Slow: for tests.
  bool audit() const;

 private:
  bool fits_context(const Job& job) const;
  bool leaves_a_context(const Sequence& pinned) const;
  ForecastState forecast_state(const Sequence& sequence, const Contention& contention, base::TimePoint now) const;

  void commit_samples(const api::StepResult& result);
  bool commit_prompt_scores(Sequence& sequence, std::span<const api::Sampled> scores);
  void commit_tokens(Sequence& sequence, std::span<const api::Sampled> outputs);
  Ending ending_with(const Sequence& sequence, api::TokenId token) const;
  void commit_pooled(const api::StepResult& result, base::TimePoint now);
  void roll_back(base::TimePoint now);

  Seconds step_time() const { return latency_.cost()(StepShape::of(plan_)); }
  bool interruptible() const;
  bool is_spare_flex_step() const;
  bool may_interrupt(const Sequence& sequence, base::TimePoint now) const;

  std::vector<api::TokenId> stop_tokens_;
  LatencyModel latency_;
  RunningSet running_;
  PrefillQueue queue_;
  Planner planner_;
  int context_;
  int vocabulary_;
  int pooled_size_;  // 0 if the model generates
  std::unordered_map<api::SequenceId, SequenceGroup> groups_;
  int num_paused_ = 0;
  BoostBudget boost_;
  Seconds interrupted_time_{};  // charged only after the step that the interruptions were for

  api::StepPlan plan_;
  std::span<Sequence* const> batch_;  // beside plan_.sequences; empty between steps
  base::TimePoint step_start_;
  base::TimePoint step_end_;
  std::vector<SequenceOutput> outputs_;
  std::vector<Sequence*> to_draft_;
};

}  // namespace miser::schedule
