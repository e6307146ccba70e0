#include "engine/schedule/draft/draft_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/schedule/planner.h"

namespace miser::schedule {
namespace {

// A mirror that is further behind its sequence than this is prefilled in steps of its own.
constexpr int kMostLag = api::kMaxDraftTokens + 2;

// The share of a reply's remaining time that a draft model may be expected to save.
constexpr double kLikelySaving = 0.25;

// An excerpt has so many tokens from the start of a sequence, where the task is set, and from its end. Lookup still
// copies from all of it, so reading the rest saves only a little more of the reply's time.
constexpr int kExcerptStart = 96;
constexpr int kExcerptEnd = 32;
constexpr double kSavingOfWholeText = 0.08;

// When drafts have been too poor to pay, one is made this seldom, to notice if they get better.
constexpr int kRetryAfterSteps = 16;
constexpr float kHopefulChance = 0.8F;

}  // namespace

DraftModel::DraftModel(api::Executor& executor, const StepCost& cost, Clock clock)
    : executor_(executor),
      cost_(cost),
      clock_(std::move(clock)),
      pool_(executor.limits()),
      context_(std::min(executor.limits().context, pool_.capacity())) {}

void DraftModel::propose(std::span<const Target> targets, StepShape step, Seconds gap, const LatencyModel& latency) {
  // A model that seems too slow to pay is not run, so nothing else would correct that.
  if (clock_() - last_run_ > Slowdown::kMemory) cost_.forget_slowdown();
  const Seconds step_time = latency.cost()(step);
  const Seconds row = latency.cost()(step.with_draft(targets.front().sequence->num_tokens())) - step_time;
  const auto count = static_cast<int>(targets.size());
  const Seconds round = cost_(StepShape::decodes(count, step.context)) + count * row;
  if (!Planner::draft_pays(step.rows, step_time, kHopefulChance * static_cast<float>(count), round)) return;

  double likely = 0;
  for (const Target& target : targets) likely += target.scorer->chance_of_sample();
  if (!Planner::draft_pays(step.rows, step_time, likely, round) && ++idle_steps_ % kRetryAfterSteps != 0) return;

  const api::ExecutorLimits& limits = executor_.limits();
  Seconds time_left = latency.budget(step, gap) - step_time;
  int rows = 0;
  drafting_.clear();
  for (const Target& target : targets) {
    const Seconds time_to_come = latency.tokens_to_come(*target.sequence) * step_time / step.rows;
    Mirror* const mirror = update_mirror(*target.sequence, time_to_come);
    if (mirror == nullptr || !catch_up(*mirror, kLikelySaving * time_to_come, time_left)) continue;
    rows += mirror->certain - mirror->computed;
    if (rows > limits.step_tokens || std::ssize(drafting_) == limits.step_outputs) break;
    drafting_.push_back({target, mirror});
  }
  draft_tokens(step, step_time + time_left, latency);
}

// nullptr if the model cannot take the sequence's tokens. `time_to_come` is what its reply would take without drafts.
DraftModel::Mirror* DraftModel::update_mirror(const Sequence& sequence, Seconds time_to_come) {
  if (!sequence.job().embeddings.empty()) return nullptr;  // they are of the large model's space
  const auto [entry, is_new] = mirrors_.try_emplace(sequence.id());
  Mirror& mirror = entry->second;
  const auto news = sequence.first(sequence.num_tokens()).subspan(mirror.certain + mirror.skipped());
  if (std::ranges::none_of(news, [&](api::TokenId token) { return lacks(token); }) &&
      (is_new ? start_mirror(mirror, sequence, time_to_come) : extend_mirror(mirror, news))) {
    mirror.lease.publish(std::span(mirror.tokens).first(mirror.computed));
    mirror.lease.slide_to(mirror.computed);
    if (mirror.lease.reach() > mirror.computed) return &mirror;
  }
  forget(sequence.id());
  return nullptr;
}

// This and the next return whether the model's context has room for a draft.
bool DraftModel::start_mirror(Mirror& mirror, const Sequence& sequence, Seconds time_to_come) {
  const int skipped = tokens_to_skip(sequence, time_to_come);
  mirror.certain = sequence.num_tokens() - skipped;
  if (!has_room_after(mirror.certain)) return false;
  mirror.scope = sequence.job().scope;
  mirror.prompt_tokens = std::max(std::min(sequence.num_prompt(), kExcerptStart), sequence.num_prompt() - skipped);
  mirror.sampling = sequence.job().sampling;
  mirror.sampling.top_logprobs = 0;
  mirror.sampling.position_offset = skipped;
  std::erase_if(mirror.sampling.banned, [&](api::TokenId token) { return lacks(token); });
  std::erase_if(mirror.sampling.logit_bias, [&](const api::TokenBias& bias) { return lacks(bias.token); });

  const std::span<const api::TokenId> all = sequence.first(sequence.num_tokens());
  mirror.shortlist = Shortlist(executor_.limits().vocabulary, mirror.sampling, all.first(sequence.num_prompt()));
  mirror.shortlist.add_reply(all.subspan(sequence.num_prompt()));

  const int most_tokens = std::min(context_, sequence.max_length() - skipped + api::kMaxDraftTokens);
  mirror.tokens.reserve(most_tokens);
  const int start = std::min(mirror.certain, kExcerptStart);
  mirror.tokens.assign(all.begin(), all.begin() + start);
  mirror.tokens.insert(mirror.tokens.end(), all.begin() + start + skipped, all.end());
  mirror.lease = PageLease(pool_, most_tokens, mirror.scope);
  mirror.computed = mirror.lease.adopt(std::span(mirror.tokens).first(mirror.certain - 1), 0);
  return true;
}

// Drops the rejected draft tokens and adds the sequence's new tokens.
bool DraftModel::extend_mirror(Mirror& mirror, std::span<const api::TokenId> news) {
  const int certain = mirror.certain + static_cast<int>(news.size());
  if (!has_room_after(certain)) return false;
  const auto right = std::ranges::mismatch(news, std::span(mirror.tokens).subspan(mirror.certain)).in1 - news.begin();
  mirror.computed = std::min({mirror.computed, mirror.certain + static_cast<int>(right), certain - 1});
  mirror.tokens.resize(std::exchange(mirror.certain, certain));
  mirror.tokens.insert(mirror.tokens.end(), news.begin(), news.end());
  mirror.shortlist.add_reply(news);
  return true;
}

// The middle of a sequence is left out if it does not fit, or if prefilling it takes longer than it is likely to save.
int DraftModel::tokens_to_skip(const Sequence& sequence, Seconds time_to_come) {
  constexpr int kExcerpt = kExcerptStart + kExcerptEnd;
  const int tokens = sequence.num_tokens();
  // In a shorter context, the reply would soon need a new excerpt.
  if (tokens <= kExcerpt || context_ < 2 * kExcerpt) return 0;
  if (!has_room_after(tokens)) return tokens - kExcerpt;
  const int cached = PageLease(pool_, tokens, sequence.job().scope).adopt(sequence.first(tokens - 1), 0);
  const Seconds more_time =
      cost_(StepShape().with(cached, tokens)) - cost_(StepShape().with(std::min(cached, kExcerptStart), kExcerpt));
  return more_time > kSavingOfWholeText * time_to_come ? tokens - kExcerpt : 0;
}

// Whether the mirror has nearly caught up with its sequence now.
bool DraftModel::catch_up(Mirror& mirror, Seconds worth, Seconds& time_left) {
  const int most_rows = executor_.limits().step_tokens;
  if (mirror.certain - mirror.computed <= std::min(kMostLag, most_rows)) return true;
  if (cost_(StepShape().with(mirror.computed, mirror.certain)) > worth) return false;
  const int most = std::min(std::min(mirror.certain - 1, mirror.lease.reach()) - mirror.computed, most_rows);
  const int rows = cost_.rows_within({}, mirror.computed, most, time_left);
  if (rows == 0) return false;
  time_left -= cost_(StepShape().with(mirror.computed, mirror.computed + rows));
  plan(mirror, mirror.computed + rows, 0);
  run();
  return mirror.computed == mirror.certain - 1;
}

// A round drafts one more token for each sequence, for as long as the next is likely to pay for its time in both
// models.
void DraftModel::draft_tokens(StepShape step, Seconds budget, const LatencyModel& latency) {
  double tokens = step.rows;
  Seconds spent{};
  for (int round = 0; round < api::kMaxDraftTokens; ++round) {
    double more_tokens = 0;
    StepShape longer = step;
    int64_t own_positions = 0;
    std::erase_if(drafting_, [&](const Drafting& each) {
      const auto [sequence, scorer] = each.target;
      const auto end = static_cast<int>(each.mirror->tokens.size());
      const int position = end + each.mirror->skipped();
      if (position + 1 >= sequence->max_length() || each.mirror->lease.reach() < end) return true;
      each.mirror->lease.cover(end);
      more_tokens += scorer->chance_of_sample() * (round == 0 ? 1 : sequence->draft.chances[round - 1]);
      longer = longer.with_draft(position);
      own_positions += end;
      return false;
    });
    const Seconds time = spent + latency.cost()(step);
    const Seconds own = cost_(StepShape::decodes(longer.rows - step.rows, own_positions));
    const Seconds more_time = own + latency.cost()(longer) - latency.cost()(step);
    if (drafting_.empty() || time + more_time > budget) return;
    if (round > 0 && !Planner::draft_pays(tokens, time, more_tokens, more_time)) return;

    for (const Drafting& each : drafting_) plan(*each.mirror, static_cast<int>(each.mirror->tokens.size()), 1);
    run();
    const auto failed = [](const api::Sampled& sampled) { return sampled.chosen.token == api::Sampled::kFailed; };
    if (std::ranges::any_of(result_.outputs, failed)) return;
    for (size_t i = 0; i < drafting_.size(); ++i) {
      const auto [sequence, scorer] = drafting_[i].target;
      const auto [token, logprob] = result_.outputs[i].chosen;
      if (round == 0) scorer->begin(sequence->draft, DraftSource::model);
      scorer->add_sample(sequence->draft, token, std::exp(logprob));
      drafting_[i].mirror->tokens.push_back(token);
      tokens += sequence->draft.chances[round];
    }
    spent += own;
    step = longer;
  }
}

// The request's own sampling and seed make the small model draw as the large one will, where the two agree.
void DraftModel::plan(Mirror& mirror, int end, int outputs) {
  mirror.lease.cover(end);
  api::SequenceStep& step = plan_.sequences.emplace_back();
  step = {.tokens = std::span(mirror.tokens).first(end),
          .computed = std::exchange(mirror.computed, end),
          .outputs = outputs,
          .prompt_tokens = mirror.prompt_tokens,
          .sampling = &mirror.sampling,
          .shortlist = mirror.shortlist.mask()};
  // The sequence's last token may be run again, if the sequence skips a step.
  const bool in_prefill = step.computed < mirror.prompt_tokens;
  mirror.lease.stage(step, mirror.certain - 1, in_prefill ? std::optional(mirror.prompt_tokens) : std::nullopt);
}

void DraftModel::run() {
  const base::TimePoint start = clock_();
  executor_.run(plan_, result_);
  last_run_ = clock_();
  cost_.observe(StepShape::of(plan_), last_run_ - start);
  plan_.sequences.clear();
}

}  // namespace miser::schedule
