#include "engine/schedule/draft/layer_drafter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "engine/schedule/planner.h"

namespace miser::schedule {
namespace {

// While drafts are too poor to pay, this share of the model's time goes to trials, to notice if they get better.
constexpr double kTrialShare = 0.01;
// The time for so many may be saved up, so that a few misses in a row do not stop good layers for long.
constexpr double kMostSavedTrials = 8;

constexpr int kWarmUpRounds = 3;

api::SequenceStep step_of(const Sequence& sequence) {
  api::SequenceStep step = {.id = sequence.id(),
                            .tokens = sequence.first(sequence.num_tokens()),
                            .computed = sequence.num_computed(),
                            .outputs = 1,
                            .prompt_tokens = sequence.num_prompt()};
  for (int group = 0; group < api::kMaxPageGroups; ++group) step.pages[group] = sequence.lease().table(group);
  return step;
}

}  // namespace

LayerDrafter::LayerDrafter(api::DraftLayers& layers, const StepCost& cost, Clock clock)
    : layers_(layers),
      cost_(cost),
      clock_(std::move(clock)),
      time_for_trials_(kMostSavedTrials * cost(StepShape::decodes(1, 1))) {}

std::optional<StepCost> LayerDrafter::warm_up(api::Executor& model, api::DraftLayers& layers, const Clock& clock) {
  const std::array<api::TokenId, 2> tokens{};
  const std::array<api::PageId, 1> pages{};
  const api::Sampling sampling = {.top_logprobs = 0};
  api::StepPlan plan = {
      {{.tokens = std::span(tokens).first(1), .outputs = 1, .sampling = &sampling, .pages = {pages, pages}}}};
  api::StepResult result;
  model.run(plan, result);
  plan.sequences[0].tokens = tokens;
  plan.sequences[0].computed = 1;
  Seconds fastest = kNoLimit;
  for (int i = 0; i < kWarmUpRounds; ++i) {
    const base::TimePoint start = clock();
    layers.draft(plan, result);
    fastest = std::min<Seconds>(fastest, clock() - start);
    if (result.outputs[0].chosen.token == api::Sampled::kFailed) return std::nullopt;
  }
  return StepCost::fitted(std::array{TimedStep{StepShape::decodes(1, 1), fastest}});
}

// A round drafts one more token for each sequence, for as long as that is likely to pay for its own time and for its
// rows in the model's step.
void LayerDrafter::propose(std::span<const Target> targets, StepShape step, Seconds gap, const LatencyModel& latency) {
  if (clock_() - last_run_ > Slowdown::kMemory) cost_.forget_slowdown();
  drafting_.clear();
  for (const Target& target : targets) {
    const Sequence& sequence = *target.sequence;
    const int room = sequence.max_length() - sequence.num_tokens() - 1;
    drafting_.push_back({target, std::min(layers_.reach(step_of(sequence)), room)});
  }
  const Seconds budget = latency.budget(step, gap);
  double tokens = step.rows;
  Seconds spent{};
  for (int round = 0;; ++round) {
    std::erase_if(drafting_, [&](const Drafting& each) { return each.most <= round; });
    if (drafting_.empty()) return;
    double more_tokens = 0;
    StepShape longer = step;
    for (const Drafting& each : drafting_) {
      const auto [sequence, scorer] = each.target;
      more_tokens += scorer->chance_of_sample() * (round == 0 ? 1 : sequence->draft.chances[round - 1]);
      longer = longer.with_draft(sequence->num_tokens() + round);
    }
    const StepShape own = StepShape::decodes(longer.rows - step.rows, longer.attended - step.attended);
    const Seconds time = spent + latency.cost()(step);
    spent += cost_(own);
    const Seconds longer_time = spent + latency.cost()(longer);
    if (longer_time > budget) return;
    const bool pays = Planner::draft_pays(tokens, time, more_tokens, longer_time - time);
    if (round == 0) time_for_trials_ = std::min(time_for_trials_ + kTrialShare * time, kMostSavedTrials * spent);
    if (!pays) {
      if (round > 0 || time_for_trials_ < spent) return;
      time_for_trials_ -= spent;
    }
    tokens += run_round(round, own);
    step = longer;
  }
}

// Drops the last draft and adds the sequence's new tokens.
LayerDrafter::Mirror& LayerDrafter::update_mirror(const Sequence& sequence) {
  const auto [entry, is_new] = mirrors_.try_emplace(sequence.id());
  Mirror& mirror = entry->second;
  if (is_new) {
    mirror.tokens.reserve(sequence.max_length());
    // The request's own sampling and seed make the layers draw as the model will, where the two agree.
    mirror.sampling = sequence.job().sampling;
    mirror.sampling.top_logprobs = 0;
  }
  const auto news = sequence.first(sequence.num_tokens()).subspan(mirror.certain);
  mirror.tokens.resize(std::exchange(mirror.certain, sequence.num_tokens()));
  mirror.tokens.insert(mirror.tokens.end(), news.begin(), news.end());
  return mirror;
}

// Returns how many of the round's tokens are likely to be accepted.
double LayerDrafter::run_round(int round, const StepShape& shape) {
  plan_.sequences.clear();
  for (Drafting& each : drafting_) {
    if (round == 0) each.mirror = &update_mirror(*each.target.sequence);
    api::SequenceStep& step = plan_.sequences.emplace_back(step_of(*each.target.sequence));
    step.tokens = each.mirror->tokens;
    step.sampling = &each.mirror->sampling;
  }
  const base::TimePoint start = clock_();
  layers_.draft(plan_, result_);
  last_run_ = clock_();
  cost_.observe(shape, last_run_ - start);

  double likely = 0;
  for (size_t i = 0; i < drafting_.size(); ++i) {
    const auto [sequence, scorer] = drafting_[i].target;
    const auto [token, logprob] = result_.outputs[i].chosen;
    if (round == 0) scorer->begin(sequence->draft, DraftSource::model);
    scorer->add_sample(sequence->draft, token, std::exp(logprob));
    if (token == api::Sampled::kFailed) {
      // The scorer will count it as wrong, so layers whose logits stay broken are soon left alone.
      drafting_[i].most = sequence->draft.size = round;
      continue;
    }
    drafting_[i].mirror->tokens.push_back(token);
    likely += sequence->draft.chances[round];
  }
  return likely;
}

}  // namespace miser::schedule
