#include "engine/schedule/scheduler.h"

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "core/base/check.h"

namespace miser::schedule {
namespace {

constexpr int kProbeTokens = 32;
constexpr int kProbeReply = 3;

}  // namespace

Scheduler::Scheduler(const api::ExecutorLimits& limits, Options options, const StepCost& cost)
    : stop_tokens_(std::move(options.stop_tokens)),
      // The targets are for generated tokens.
      latency_(cost, limits.generates() ? options.targets : Targets(), limits),
      running_(limits, options),
      queue_(options.max_queue_delay),
      planner_(limits, latency_, running_, queue_),
      context_(std::min(limits.context, pool().capacity())),
      vocabulary_(limits.vocabulary),
      pooled_size_(limits.pooled_size) {
  plan_.sequences.reserve(max_running());
  outputs_.reserve(limits.step_outputs);
  to_draft_.reserve(max_running());
}

// Adding and removing jobs

std::optional<Refusal> Scheduler::add(api::SequenceId id, Job job, base::TimePoint now, const Contention& contention) {
  MISER_CHECK(job.max_tokens > 0 && !groups_.contains(id));
  MISER_CHECK(!job.prefill_only || (job.max_tokens == 1 && job.sampling.prompt_logprobs < 0));
  if (!fits_context(job)) return Refusal{Refusal::Reason::too_long};
  if (idle() && now - step_end_ > Slowdown::kMemory) latency_.cost().forget_slowdown();
  if (!running_.has_open(job.tier)) planner_.note_new_work(job.tier, now);
  if (pool().groups() == 0) job.scope.clear();
  SequenceGroup& group = groups_.try_emplace(id, id, std::move(job), context_).first->second;
  Sequence& sequence = group.sequences.front();
  sequence.expect_cached(running_.cached_tokens(group.job(), sequence.cacheable()));

  std::optional<Refusal> refusal;
  if (group.job().scope == PrefixTree::kPinned && !leaves_a_context(sequence)) {
    refusal = {Refusal::Reason::too_long};
  } else if (!running_.open(group)) {
    refusal = {Refusal::Reason::queue_full};
  } else if ((refusal = queue_.admit(sequence, forecast_state(sequence, contention, now), now))) {
    running_.close(group);
  }
  if (refusal) groups_.erase(id);
  return refusal;
}

bool Scheduler::fits_context(const Job& job) const {
  if (pooled_size_ == 0) return job.inputs.empty() && !job.prompt.empty() && std::ssize(job.prompt) < context_;
  return !job.inputs.empty() && std::ranges::all_of(job.inputs, [&](const PoolingInput& input) {
    return !input.tokens.empty() && std::ssize(input.tokens) <= context_;
  });
}

bool Scheduler::leaves_a_context(const Sequence& pinned) const {
  const int pages = pages_for(pinned.num_tokens()) - pinned.num_cached() / api::kPageTokens;
  for (int group = 0; group < pool().groups(); ++group) {
    if (pool().available(group) - pages < pool().pages_needed(group, context_)) return false;
  }
  return !pool().recurrent() || pool().available(kSnapshots) > 0;
}

ForecastState Scheduler::forecast_state(const Sequence& sequence, const Contention& contention,
                                        base::TimePoint now) const {
  const api::Tier tier = sequence.job().tier;
  const bool waits_for_step = !batch_.empty() && !(may_interrupt(sequence, now) && is_spare_flex_step());
  return {.latency = &latency_,
          .running = running_.sequences(),
          .free_slots = running_.free_slots(tier),
          .free_pages = pool().groups() > 0 ? running_.free_pages(tier, 0) : std::numeric_limits<int>::max() / 2,
          .step_left = waits_for_step ? std::max(step_time() - Seconds(now - step_start_), Seconds()) : Seconds(),
          .contention = contention,
          .may_boost = boost_.available(now)};
}

bool Scheduler::probe(api::SequenceId id, base::TimePoint now) {
  std::vector<api::TokenId> tokens(std::min(kProbeTokens, context_ - 1));
  const Seconds time = latency_.prefill_time(0, static_cast<int>(tokens.size()));
  if (!idle() || !Slowdown::probe_is_due(now - step_end_, time)) return false;
  // Equal tokens would all go to the same experts.
  std::ranges::generate(tokens, [&, random = std::minstd_rand()]() mutable { return random() % vocabulary_; });
  Job job = {.max_tokens = kProbeReply, .tenant = Job::kOwn, .tier = api::Tier::flex, .received = now};
  if (pooled_size_ > 0) {
    job.inputs.push_back({std::move(tokens)});
  } else {
    job.prompt = std::move(tokens);
  }
  return !add(id, std::move(job), now);
}

void Scheduler::set_paused(api::SequenceId id, bool paused) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return;
  for (Sequence& sequence : found->second.sequences) {
    if (std::exchange(sequence.paused, paused) != paused) num_paused_ += paused ? 1 : -1;
  }
}

bool Scheduler::cancel(api::SequenceId id) {
  MISER_CHECK(batch_.empty());
  const auto found = groups_.find(id);
  if (found == groups_.end()) return false;
  set_paused(id, false);
  for (Sequence& sequence : found->second.sequences) queue_.remove(sequence);
  running_.close(found->second);
  groups_.erase(found);
  return true;
}

// Planning a step

std::span<Sequence* const> Scheduler::sequences_to_draft() {
  to_draft_.clear();
  if (queue_.has_any_above_flex()) return {};
  StepShape shape;
  for (Sequence* const sequence : running_.sequences()) {
    if (sequence->flex() != running_.sequences().front()->flex()) break;
    if (sequence->prefilling) return {};
    if (sequence->paused) continue;
    to_draft_.push_back(sequence);
    shape = shape.with(sequence->num_computed(), sequence->num_tokens(), 1);
  }
  if (to_draft_.empty()) return {};
  const Seconds time = latency_.cost()(shape);
  const Seconds row = latency_.cost()(shape.with_draft(to_draft_.front()->num_tokens())) - time;
  return Planner::draft_pays(shape.rows, time, 1, row) ? to_draft_ : std::span<Sequence* const>();
}

const api::StepPlan& Scheduler::plan(base::TimePoint now, const std::atomic<bool>* interrupt) {
  MISER_CHECK(batch_.empty());
  running_.fit_memory();
  batch_ = planner_.plan(now, now - step_end_, boost_.available(now));
  MISER_CHECK(idle() || num_paused_ > 0 || pool().has_lent_pages() || !batch_.empty());
  step_start_ = now;
  plan_.sequences.clear();
  plan_.interrupt = interruptible() ? interrupt : nullptr;
  for (Sequence* const sequence : batch_) {
    if (!sequence->group().started()) sequence->group().first_step = now;
    sequence->fill(plan_.sequences.emplace_back());
  }
  return plan_;
}

// Committing a step

void Scheduler::limit_drafts(api::SequenceId id, int most) { groups_.at(id).sequences.front().limit_drafts(most); }

std::span<const SequenceOutput> Scheduler::commit(const api::StepResult& result, base::TimePoint now) {
  outputs_.clear();
  if (batch_.empty()) return outputs_;
  if (result.interrupted) {
    roll_back(now);
    return outputs_;
  }
  const Seconds time = now - step_start_;
  if (planner_.wanted_boost()) boost_.charge_step(time, now);
  if (interrupted_time_ > Seconds()) boost_.charge_interruption(std::exchange(interrupted_time_, {}), now);
  planner_.note_step(time, now);
  latency_.cost().observe(StepShape::of(plan_), time);
  step_end_ = now;

  if (pooled_size_ > 0) {
    commit_pooled(result, now);
  } else {
    commit_samples(result);
  }
  batch_ = {};
  for (const SequenceOutput& output : outputs_) {
    if (output.ending != Ending::none) cancel(output.id);
  }
  return outputs_;
}

void Scheduler::commit_samples(const api::StepResult& result) {
  std::span<const api::Sampled> outputs = result.outputs;
  for (size_t index = 0; index < batch_.size(); ++index) {
    Sequence& sequence = *batch_[index];
    const auto count = static_cast<size_t>(plan_.sequences[index].outputs);
    const size_t scores = plan_.sequences[index].given.size();
    MISER_CHECK(count <= outputs.size());
    sequence.commit_rows();
    if (commit_prompt_scores(sequence, outputs.first(scores)) && count > scores)
      commit_tokens(sequence, outputs.subspan(scores, count - scores));
    sequence.end_step();
    outputs = outputs.subspan(count);
  }
}

// False if the sequence has failed.
bool Scheduler::commit_prompt_scores(Sequence& sequence, std::span<const api::Sampled> scores) {
  for (const api::Sampled& scored : scores) {
    const bool failed = scored.chosen.token == api::Sampled::kFailed;
    outputs_.push_back({.id = sequence.id(),
                        .sampled = &scored,
                        .ending = failed ? Ending::failed : Ending::none,
                        .is_prompt_score = true});
    if (failed) return false;
    sequence.commit_prompt_score();
  }
  return true;
}

// Verifies the draft. Each output is the model's own sample after the tokens before it, and stands if those were all
// accepted. So a draft changes only how many tokens a step yields, and never which.
void Scheduler::commit_tokens(Sequence& sequence, std::span<const api::Sampled> outputs) {
  queue_.remove(sequence);
  int drafts = sequence.num_drafts();
  for (const api::Sampled& sampled : outputs) {
    const api::TokenId token = sampled.chosen.token;
    const Ending ending = ending_with(sequence, token);
    const bool was_drafted = sequence.is_next_draft(token);
    outputs_.push_back({.id = sequence.id(),
                        .sampled = &sampled,
                        .ending = ending,
                        .scheduled = sequence.group().first_step,
                        .cached = sequence.num_cached(),
                        .drafts = std::exchange(drafts, 0),
                        .was_drafted = was_drafted});
    if (ending != Ending::none) {
      if (sequence.job().tenant != Job::kOwn && !sequence.job().prefill_only)
        latency_.note_reply(sequence.num_tokens() + 1 - sequence.num_prompt());
      return;
    }
    sequence.commit_token(token);
    if (!was_drafted) return;
  }
}

Ending Scheduler::ending_with(const Sequence& sequence, api::TokenId token) const {
  if (token == api::Sampled::kFailed) return Ending::failed;
  if (std::ranges::find(stop_tokens_, token) != stop_tokens_.end()) return Ending::stop_token;
  return sequence.num_tokens() + 1 == sequence.max_length() ? Ending::length : Ending::none;
}

void Scheduler::commit_pooled(const api::StepResult& result, base::TimePoint now) {
  std::span<const float> vectors = result.pooled;
  for (Sequence* const sequence : batch_) {
    sequence->commit_rows();
    sequence->end_step();
    if (sequence->num_computed() < sequence->num_tokens()) continue;
    MISER_CHECK(std::ssize(vectors) >= pooled_size_);
    SequenceGroup& group = sequence->group();
    outputs_.push_back({.id = group.id,
                        .ending = group.sequences.size() == 1 ? Ending::all_pooled : Ending::none,
                        .scheduled = group.first_step,
                        .cached = sequence->num_cached(),
                        .pooled = vectors.first(pooled_size_),
                        .input = sequence->index()});
    vectors = vectors.subspan(pooled_size_);
    queue_.remove(*sequence);
    running_.stop(*sequence);
    group.sequences.remove_if([&](const Sequence& each) { return &each == sequence; });
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    SequenceGroup& group = groups_.at(outputs_[i].id);
    const bool is_first = i == 0 || outputs_[i - 1].id != group.id;
    if (is_first && !group.sequences.empty()) queue_.requeue(group, now);
  }
}

void Scheduler::roll_back(base::TimePoint now) {
  MISER_CHECK(interruptible());
  // A step in which the process was suspended counts for no more than twice its predicted time.
  if (!is_spare_flex_step() || !queue_.has_any_above_flex())
    interrupted_time_ += std::min(Seconds(now - step_start_), 2 * step_time());
  for (Sequence* const sequence : batch_) {
    sequence->roll_back();
    // A job that pools may hold every slot, and loses nothing by giving these back.
    if (pooled_size_ > 0 && sequence->num_computed() == 0) running_.stop(*sequence);
  }
  batch_ = {};
}

// Interrupting a step

// A recurrent state cannot be rolled back, and a gap target has no room for a lost step.
bool Scheduler::interruptible() const {
  const auto can_wait = [](const Sequence* each) { return each->prefilling || each->gap_target == kNoLimit; };
  return !batch_.empty() && !pool().recurrent() && std::ranges::all_of(batch_, can_wait);
}

// Such a step only uses time that no other tier wanted, so interrupting it for one costs no boost.
bool Scheduler::is_spare_flex_step() const {
  return !planner_.had_flex_share() && std::ranges::all_of(batch_, &Sequence::flex);
}

bool Scheduler::may_interrupt(const Sequence& sequence, base::TimePoint now) const {
  return interruptible() && ((is_spare_flex_step() && !sequence.flex()) || boost_.available(now)) &&
         std::ranges::all_of(batch_, [&](const Sequence* other) { return sequence.outranks(*other); });
}

bool Scheduler::should_interrupt_for(api::SequenceId id, base::TimePoint now) const {
  const Sequence& sequence = groups_.at(id).sequences.front();
  if (queue_.front() != &sequence || !may_interrupt(sequence, now)) return false;
  const bool gets_slot =
      pooled_size_ > 0 || running_.free_slots(sequence.job().tier) > 0 || running_.victim_for(sequence) != nullptr;
  // A long prompt would hardly notice the wait.
  const bool is_short = latency_.prefill_time(sequence.num_shared(), sequence.num_tokens()) < 4 * step_time();
  return gets_slot && (is_spare_flex_step() || is_short);
}

// What the engine asks about the load

base::Standing Scheduler::standing() const {
  const auto rank = [](const Sequence* each) { return std::pair(each->job().tier, each->standing().open); };
  return std::ranges::min(batch_, {}, rank)->standing();
}

bool Scheduler::has_several_owners() const {
  const std::span<Sequence* const> all = running_.sequences();
  return std::ranges::any_of(
      all, [&](const Sequence* each) { return each->standing().owner != all.front()->standing().owner; });
}

bool Scheduler::outranks_running(api::SequenceId id) const {
  const Sequence& sequence = groups_.at(id).sequences.front();
  return running() > 0 &&
         std::ranges::all_of(running_.sequences(), [&](const Sequence* other) { return sequence.outranks(*other); });
}

int Scheduler::waiting() const {
  int open = 0;
  for (const auto& [id, group] : groups_) open += static_cast<int>(group.sequences.size()) + group.inputs_left();
  return open - running();
}

Urgency Scheduler::urgency(base::TimePoint now) const {
  Urgency most = {.open = std::numeric_limits<int>::max() / 4};
  for (const auto& [id, group] : groups_) most.tier = std::min(most.tier, group.job().tier);
  int64_t rows = 0;
  int longest_reply = 0;
  for (const auto& [id, group] : groups_) {
    if (group.job().tier != most.tier) continue;
    rows += group.tokens_left();
    for (const Sequence& sequence : group.sequences) {
      const Seconds waited = now - group.job().received;
      const Seconds left = sequence.prefilling ? sequence.first_token_target - waited : sequence.gap_target;
      most.max_wait = std::min(most.max_wait, Urgency::of(most.tier, left).max_wait);
      most.open = std::min(most.open, sequence.standing().open);
      const int to_come = latency_.tokens_to_come(sequence);
      rows += sequence.num_tokens() - std::max(sequence.num_computed(), sequence.num_shared()) + to_come;
      longest_reply = std::max(longest_reply, to_come);
    }
  }
  const Sequence* const first = queue_.front();
  most.fresh = first != nullptr && !first->group().started() && first->job().tier == most.tier &&
               first->standing().open == most.open && first->job().tenant != Job::kOwn;
  most.backlog = std::max(static_cast<double>(rows) * latency_.row_time(),
                          longest_reply * latency_.cost()(StepShape::decodes(1, 1)));
  return most;
}

bool Scheduler::audit() const {
  std::vector<const PageLease*> leases;
  for (const auto& [id, group] : groups_) {
    if (group.sequences.empty()) return false;
    for (const Sequence& sequence : group.sequences) {
      const int uncomputed = sequence.num_tokens() - sequence.num_computed();
      if (uncomputed <= 0 || (!sequence.running() && sequence.num_computed() != 0)) return false;
      if (std::ranges::count(running_.sequences(), &sequence) != (sequence.running() ? 1 : 0)) return false;
      if (std::ranges::count(queue_.order(), &sequence) != (sequence.prefilling ? 1 : 0)) return false;
      if (!sequence.prefilling && (!sequence.running() || uncomputed != 1)) return false;
      leases.push_back(&sequence.lease());
    }
  }
  return running() <= max_running() && pool().audit(leases);
}

}  // namespace miser::schedule
