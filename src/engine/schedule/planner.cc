#include "engine/schedule/planner.h"

#include <algorithm>
#include <utility>

namespace miser::schedule {
namespace {

// `flex` work may make a step of other tiers' decodes this much longer.
constexpr double kSpareTime = 1.15;

// A prompt that has waited less than this goes before the share of `flex`, until that is overdue.
constexpr Seconds kJustArrived{0.1};

// A prompt computes fewer tokens than this itself, rather than wait a step for another that has them too.
constexpr int kLeastRowsToWaitFor = 4;

// Predicted times are rough, and a row is never quite free.
constexpr double kDraftMargin = 1.15;
constexpr double kLeastRowShare = 0.03;

}  // namespace

Planner::Planner(const api::ExecutorLimits& limits, const LatencyModel& latency, RunningSet& running,
                 PrefillQueue& queue)
    : latency_(latency),
      running_(running),
      queue_(queue),
      step_tokens_(limits.step_tokens),
      step_outputs_(limits.step_outputs),
      pools_(!limits.generates()) {
  batch_.reserve(running.max_running());
}

std::span<Sequence* const> Planner::plan(base::TimePoint now, Seconds waited, bool may_boost) {
  if (pools_ && running_.has_open(api::Tier::priority) && running_.has_open(api::Tier::standard))
    queue_.let_default_lead(default_share_.is_due(now));
  make_room(now);
  const Sequence* const to_boost = find_prompt_to_boost();
  wanted_boost_ = to_boost != nullptr;
  boosted_ = wanted_boost_ && may_boost ? std::optional(to_boost->standing()) : std::nullopt;
  fill(now, waited);
  // The boosted prompt may be waiting for the pages of those that it outranks.
  if (batch_.empty() && std::exchange(boosted_, std::nullopt)) fill(now, waited);
  return batch_;
}

// Preempts for a waiting prompt that has a right to a slot or pages. This comes first, since a sequence that is in the
// step cannot be preempted.
void Planner::make_room(base::TimePoint now) {
  std::optional<base::Owner> tried;
  for (Sequence* const sequence : queue_.order()) {
    const base::Owner owner = sequence->standing().owner;
    if (sequence->running() || sequence->paused || std::exchange(tried, owner) == owner) continue;
    Sequence* victim = running_.victim_for(*sequence);
    if (victim == nullptr) continue;
    // Preempting changes the queue, so only one sequence is served in each step.
    for (; victim != nullptr && !running_.has_room_for(*sequence); victim = running_.victim_for(*sequence)) {
      victim->protected_until = victim->num_computed() + api::kPageTokens;
      preempt(*victim, sequence);
      if (running_.start(*sequence)) break;
      // The prompt is still waiting, so a `flex` victim that its share restarted would only be preempted again.
      if (victim->flex() && running_.victim_for(*sequence) == nullptr) flex_share_.restart(now);
    }
    return;
  }
}

// The prompt that is prefilled next, if it outranks work that would otherwise share its step.
const Sequence* Planner::find_prompt_to_boost() {
  const std::span<Sequence* const> order = queue_.order();
  const auto outranks_any = [&](const Sequence& prompt) {
    const auto is_outranked = [&](const Sequence* other) {
      return other->flex() == prompt.flex() && prompt.outranks(*other);
    };
    return std::ranges::any_of(running_.sequences(), is_outranked) || std::ranges::any_of(order, is_outranked);
  };
  if (order.empty()) return nullptr;
  const Sequence& first = *order.front();
  if (outranks_any(first) && (first.running() || running_.has_room_for(first))) return &first;
  // One that make_room() has started may be behind some that have no room.
  const auto started = std::ranges::find_if(order, &Sequence::running);
  return started != order.end() && *started != &first && outranks_any(**started) ? *started : nullptr;
}

void Planner::fill(base::TimePoint now, Seconds waited) {
  batch_.clear();
  shape_ = {};
  gap_ = kNoLimit;
  had_flex_share_ = false;
  const auto budget = [&] { return latency_.budget(shape_, gap_) - (batch_.empty() ? Seconds() : waited); };

  plan_decodes(false, kNoLimit);
  Seconds time = budget();
  const bool prompts_wait = queue_.has_any_above_flex();
  if ((prompts_wait || !batch_.empty()) && flex_share_is_due(now)) plan_flex_share(time);
  if (prompts_wait) plan_prefills(false, time);

  // `flex` gets the whole step if no other tier wants it, or else the rows that are nearly free.
  if (!had_flex_share_ && (!prompts_wait || batch_.empty())) {
    const bool spare_only = !batch_.empty();
    const Seconds spare = std::min(time, kSpareTime * latency_.cost()(shape_));
    plan_decodes(true, spare_only ? spare : kNoLimit);
    if (!spare_only) time = budget();
    plan_prefills(true, spare_only ? spare : time);
  }
  if (!prompts_wait && std::ranges::none_of(batch_, &Sequence::prefilling)) plan_drafts(time);
}

void Planner::plan_decodes(bool flex, Seconds budget) {
  // By index, since preempting shortens the list.
  for (size_t i = 0; i < running_.sequences().size(); ++i) {
    Sequence& sequence = *running_.sequences()[i];
    if (sequence.prefilling || sequence.flex() != flex || is_left_out(sequence)) continue;
    if (budget != kNoLimit && latency_.cost()(shape_.with(sequence.num_computed(), sequence.num_tokens(), 1)) > budget)
      return;
    if (!find_page(sequence)) continue;
    schedule(sequence, sequence.num_tokens());
    gap_ = std::min(gap_, sequence.gap_target);
  }
}

void Planner::plan_prefills(bool flex, Seconds budget) {
  // Once a prompt has found no room, only one of a higher tier may start in its place.
  std::optional<api::Tier> blocked;
  for (size_t i = 0; i < queue_.order().size(); ++i) {
    Sequence& sequence = *queue_.order()[i];
    const api::Tier tier = sequence.job().tier;
    if (sequence.flex() != flex) {
      if (!flex) return;
      if (!sequence.running()) blocked = tier;
      continue;
    }
    if (is_left_out(sequence) || (!sequence.running() && blocked && tier >= *blocked)) continue;
    if (!latency_.has_room_for(shape_, sequence, budget)) return;
    if (!sequence.running() && !running_.start(sequence)) {
      blocked = tier;
      continue;
    }
    const int64_t preemptions = preemptions_;
    if (!prefill_chunk(sequence, budget)) return;
    if (preemptions_ != preemptions) i = std::ranges::find(queue_.order(), &sequence) - queue_.order().begin();
  }
}

// The oldest `flex` sequence advances by at least one row.
void Planner::plan_flex_share(Seconds budget) {
  const auto is_ready = [](const Sequence* each) { return each->flex() && !each->paused; };
  const auto candidates = running_.running_of(api::Tier::flex) > 0 ? running_.sequences() : queue_.order();
  const auto found = std::ranges::find_if(candidates, is_ready);
  if (found == candidates.end()) return;
  Sequence* sequence = *found;
  if (!sequence->running() && !running_.start(*sequence)) return;
  running_.protect(*sequence);
  if (shape_.rows >= step_tokens_ || shape_.outputs >= step_outputs_) return;

  const Seconds time_before = latency_.cost()(shape_);
  const size_t size_before = batch_.size();
  const int tokens = sequence->num_tokens();
  if (sequence->prefilling) {
    budget = std::max(budget, latency_.cost()(shape_.with(tokens - 1, tokens, 1)));
    // A job that pools goes on to its next inputs.
    while (prefill_chunk(*sequence, budget) && sequence->scheduled_end() == sequence->num_tokens()) {
      sequence = queue_.next_input(*sequence);
      if (sequence == nullptr || !latency_.has_room_for(shape_, *sequence, budget)) break;
      if (!sequence->running() && !running_.start(*sequence)) break;
    }
  } else if (find_page(*sequence)) {
    schedule(*sequence, tokens);
  }
  had_flex_share_ = batch_.size() > size_before;
  flex_share_time_ = latency_.cost()(shape_) - time_before;
}

// The likeliest draft token goes first, for as long as that raises the step's tokens a second. So drafts fill the
// nearly free rows of a lightly loaded machine, and stop as decodes take those rows.
void Planner::plan_drafts(Seconds budget) {
  const auto chance = [&](const Sequence* sequence) {
    return can_draft(*sequence) ? sequence->draft.chances[sequence->num_drafts()] : 0;
  };
  double tokens = shape_.rows;
  while (!batch_.empty() && shape_.rows < step_tokens_ && shape_.outputs < step_outputs_) {
    Sequence& best = **std::ranges::max_element(batch_, {}, chance);
    const StepShape longer = shape_.with_draft(best.scheduled_end());
    const Seconds time = latency_.cost()(shape_);
    const Seconds longer_time = latency_.cost()(longer);
    if (longer_time > budget || !draft_pays(tokens, time, chance(&best), longer_time - time)) return;
    tokens += chance(&best);
    best.schedule_draft_token();
    shape_ = longer;
  }
}

bool Planner::draft_pays(double tokens, Seconds time, double more_tokens, Seconds more_time) {
  return more_tokens > kDraftMargin * std::max(tokens * (more_time / time), kLeastRowShare);
}

bool Planner::can_draft(const Sequence& sequence) const {
  const int end = sequence.scheduled_end();
  return sequence.num_drafts() < sequence.draft.size && end + 1 < sequence.max_length() &&
         end < sequence.lease().reach() && sequence.flex() == batch_.front()->flex();
}

bool Planner::is_left_out(const Sequence& sequence) const {
  if (sequence.paused) return true;
  // A new job that pools gets a step without the bulk of those that have started.
  if (pools_ && sequence.group().started() && !batch_.empty() && !batch_.front()->group().started()) return true;
  // A decode with a gap target is never left out for a boosted prompt.
  return boosted_ && boosted_->outranks(sequence.standing()) &&
         (sequence.prefilling || sequence.gap_target == kNoLimit);
}

bool Planner::flex_share_is_due(base::TimePoint now) const {
  if (!running_.has_open(api::Tier::flex) || !flex_share_.is_due(now)) return false;
  const bool just_arrived = queue_.has_any_above_flex() && now - queue_.front()->job().received < kJustArrived;
  return !just_arrived || flex_share_.is_overdue(now);
}

// Whether this step computes the sequence's next page already, for another prompt with the same prefix.
bool Planner::waits_for_prefix(const Sequence& sequence) const {
  const int page_end = (sequence.num_computed() / api::kPageTokens + 1) * api::kPageTokens;
  const int wanted = std::min(page_end, sequence.first_output());
  if (wanted < page_end && (running_.pool().recurrent() || wanted - sequence.num_computed() < kLeastRowsToWaitFor))
    return false;
  return std::ranges::any_of(batch_, [&](const Sequence* other) {
    const bool shares_all = other->shares_last_page() && other->scheduled_end() == other->num_prompt();
    return other->prefilling && (other->scheduled_end() >= page_end || shares_all) &&
           sequence.common_prefix(*other) >= wanted;
  });
}

// Gives a running prompt the rows that fit. False if it leaves none for the next prompt.
bool Planner::prefill_chunk(Sequence& sequence, Seconds& budget) {
  sequence.adopt_cached_prefix();
  if (waits_for_prefix(sequence) || !find_page(sequence)) return true;

  const int from = sequence.num_computed();
  const int to = std::min(
      {sequence.num_tokens(), sequence.lease().reach(), sequence.first_output() + step_outputs_ - shape_.outputs});
  const int rows = latency_.chunk_size(shape_, sequence, from, to, budget);
  if (rows > 0) schedule(sequence, from + rows);
  if (sequence.scheduled_end() < sequence.num_tokens()) return false;
  if (pools_) queue_.next_input(sequence);
  // Its first token waits for the end of the step, so the step must not be longer than one of its gaps.
  budget = std::min(budget, latency_.budget(StepShape::decodes(1, sequence.num_tokens()), sequence.gap_target));
  return true;
}

// Makes sure that the sequence can have a page for its next row. Pages are only ever taken from a less important
// sequence, so the most important always advances. One that finds no page skips the step and keeps its own, since
// another may yet end in time.
bool Planner::find_page(Sequence& sequence) {
  while (sequence.lease().reach() <= sequence.num_computed()) {
    Sequence& last = *running_.sequences().back();
    if (&last == &sequence || last.scheduled_end() > last.num_computed()) return false;
    preempt(last);
  }
  return true;
}

void Planner::schedule(Sequence& sequence, int end) {
  sequence.schedule_up_to(end);
  shape_ = shape_.with(sequence.num_computed(), end, sequence.outputs_up_to(end));
  batch_.push_back(&sequence);
}

void Planner::preempt(Sequence& sequence, const Sequence* preempted_for) {
  running_.stop(sequence);
  queue_.put_back(sequence, preempted_for);
  ++preemptions_;
}

void Planner::note_new_work(api::Tier tier, base::TimePoint now) {
  if (tier == api::Tier::flex) flex_share_.restart(now);
  if (tier == api::Tier::standard) default_share_.restart(now);
}

void Planner::note_step(Seconds time, base::TimePoint now) {
  if (std::ranges::any_of(batch_, &Sequence::flex)) flex_share_.note_turn(had_flex_share_, flex_share_time_, now);
  if (batch_.front()->job().tier == api::Tier::standard)
    default_share_.note_turn(running_.has_open(api::Tier::priority), time, now);
}

}  // namespace miser::schedule
