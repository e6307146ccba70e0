#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/base/check.h"

namespace miser::schedule {

Scheduler::Scheduler(const api::ExecutorLimits& limits, Options options)
    : options_(std::move(options)),
      pool_(limits.page_groups),
      context_(std::min(limits.context, pool_.capacity())),
      step_tokens_(limits.step_tokens),
      // So every running sequence can have a row and an output in every step.
      max_running_(std::min({options_.max_sequences, limits.step_tokens, limits.step_outputs})) {
  MISER_CHECK(max_running_ > 0 && options_.prompt_chunk > 0);
  plan_.sequences.reserve(max_running_);
  planned_.reserve(max_running_);
  progress_.reserve(max_running_);
}

bool Scheduler::add(api::SequenceId id, Job job) {
  MISER_CHECK(job.max_tokens > 0 && !sequences_.contains(id));
  if (job.prompt.empty() || std::ssize(job.prompt) >= context_) return false;
  Sequence& sequence = waiting_.emplace_back();
  sequence.id = id;
  sequence.tokens = std::move(job.prompt);
  sequence.prompt_tokens = sequence.known();
  sequence.limit = sequence.known() + std::min(job.max_tokens, context_ - sequence.known());
  sequence.sampling = std::move(job.sampling);
  sequences_.emplace(id, std::prev(waiting_.end()));
  return true;
}

bool Scheduler::cancel(api::SequenceId id) {
  MISER_CHECK(planned_.empty());
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return false;
  (found->second->running ? running_ : waiting_).erase(found->second);
  sequences_.erase(found);
  return true;
}

const api::StepPlan& Scheduler::plan(base::TimePoint now) {
  MISER_CHECK(planned_.empty());
  plan_.sequences.clear();
  plan_decodes();
  // The chunk comes on top of the streams' rows, so that many streams do not starve a prompt.
  const int streams = static_cast<int>(planned_.size());
  plan_prompts(streams == 0 ? step_tokens_ : std::min(options_.prompt_chunk, step_tokens_ - streams), now);
  MISER_CHECK(idle() || !planned_.empty());
  return plan_;
}

// Pages are only ever taken from a younger sequence, so the oldest always advances. When the youngest itself lacks a
// page it sits the step out and keeps its work: an older one may yet end in time.
void Scheduler::plan_decodes() {
  for (Sequence& sequence : running_) {
    if (!sequence.decoding()) continue;
    while (sequence.lease.reach() < sequence.known() && &sequence != &running_.back()) preempt_youngest();
    plan_rows(sequence, 1);
  }
}

// A prompt starts only once the older ones are planned to their ends, so at most the youngest is part read.
void Scheduler::plan_prompts(int budget, base::TimePoint now) {
  bool unread = !running_.empty() && !running_.back().decoding();
  while (budget > 0 && (unread || admit_next(now))) {
    Sequence& sequence = running_.back();
    const int rows = plan_rows(sequence, budget);
    if (sequence.computed + rows < sequence.known()) return;
    budget -= rows;
    unread = false;
  }
}

// Returns the rows planned: as many as the gap, the budget and the free pages allow.
int Scheduler::plan_rows(Sequence& sequence, int budget) {
  const int rows = std::min(budget, std::min(sequence.known(), sequence.lease.reach()) - sequence.computed);
  if (rows == 0) return 0;
  const int end = sequence.computed + rows;
  sequence.lease.cover(end);

  api::SequenceStep& step = plan_.sequences.emplace_back();
  step.id = sequence.id;
  step.tokens = std::span(sequence.tokens).first(end);
  step.computed = sequence.computed;
  step.outputs = end == sequence.known() ? 1 : 0;
  step.prompt_tokens = sequence.prompt_tokens;
  step.sampling = &sequence.sampling;
  for (int group = 0; group < pool_.groups(); ++group) step.pages[group] = sequence.lease.table(group);
  planned_.push_back(&sequence);
  return rows;
}

bool Scheduler::admit_next(base::TimePoint now) {
  if (waiting_.empty() || running() == max_running_ || !has_room_for(waiting_.front())) return false;
  running_.splice(running_.end(), waiting_, waiting_.begin());
  Sequence& sequence = running_.back();
  sequence.running = true;
  sequence.scheduled = std::min(sequence.scheduled, now);
  // Room for the whole reply is set aside only now, so a long queue costs no more than its prompts.
  sequence.tokens.reserve(sequence.limit);
  sequence.lease = PageLease(pool_, sequence.limit);
  return true;
}

// Each sequence claims pages for all that it knows and for a page's worth of tokens to come. Claims never shrink, so
// a preempted sequence stays out until another has ended, and the pool does not thrash.
bool Scheduler::has_room_for(const Sequence& candidate) const {
  for (int group = 0; group < pool_.groups(); ++group) {
    const auto claim = [&](const Sequence& sequence) {
      const int to_come = std::min(api::kPageTokens, sequence.limit - 1 - sequence.known());
      return pool_.pages_needed(group, sequence.known() + to_come);
    };
    int64_t claimed = claim(candidate);
    for (const Sequence& sequence : running_) claimed += claim(sequence);
    if (claimed > pool_.pages(group)) return false;
  }
  return true;
}

void Scheduler::preempt_youngest() {
  Sequence& sequence = running_.back();
  sequence.running = false;
  sequence.computed = 0;
  sequence.lease = PageLease();
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

std::span<const Progress> Scheduler::commit(const api::StepResult& result) {
  progress_.clear();
  for (size_t index = 0; index < planned_.size(); ++index) {
    const api::SequenceStep& step = plan_.sequences[index];
    Sequence& sequence = *planned_[index];
    sequence.computed += step.rows();
    sequence.lease.slide_to(sequence.computed);
    if (step.outputs == 0) continue;
    MISER_CHECK(progress_.size() < result.outputs.size());
    const api::Sampled& sampled = result.outputs[progress_.size()];
    progress_.push_back({sequence.id, &sampled, append(sequence, sampled.chosen.token), sequence.scheduled});
  }
  planned_.clear();
  for (const Progress& progress : progress_) {
    if (progress.ending != Ending::none) cancel(progress.id);
  }
  return progress_;
}

Ending Scheduler::append(Sequence& sequence, api::TokenId token) const {
  if (token == api::Sampled::kFailed) return Ending::failed;
  if (std::ranges::find(options_.stop_tokens, token) != options_.stop_tokens.end()) return Ending::stop_token;
  sequence.tokens.push_back(token);
  return sequence.known() == sequence.limit ? Ending::length : Ending::none;
}

bool Scheduler::audit() const {
  std::vector<const PageLease*> leases;
  for (const Sequence& sequence : running_) {
    if (!sequence.running || sequence.computed >= sequence.known()) return false;
    if (planned_.empty() && !sequence.decoding() && &sequence != &running_.back()) return false;
    leases.push_back(&sequence.lease);
  }
  for (const Sequence& sequence : waiting_) {
    if (sequence.running || sequence.computed != 0 || !sequence.lease.table(0).empty()) return false;
  }
  return running() <= max_running_ && sequences_.size() == running_.size() + waiting_.size() && pool_.audit(leases);
}

}  // namespace miser::schedule
