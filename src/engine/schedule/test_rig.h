#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>

#include "engine/schedule/calibration.h"
#include "engine/schedule/draft/speculator.h"
#include "engine/schedule/scheduler.h"
#include "engine/schedule/test_executor.h"

// What the scheduler's tests share: a machine on a virtual clock.
namespace miser::schedule {

using namespace std::chrono_literals;
using Tokens = std::vector<api::TokenId>;
using Rows = std::vector<std::pair<int, int>>;  // a step's sequences, each with its rows

inline api::ExecutorLimits roomy_limits(int pages = 2000) {
  return {
      .vocabulary = 1000, .context = 4200, .step_tokens = 256, .step_outputs = 48, .page_groups = {{.pages = pages}}};
}

// Like a CPU: 20 ms to read the weights, or 2.5 ms a row if that is more, and then attention.
inline Seconds true_time(const StepShape& step) {
  return Seconds(std::max(0.02, 0.0025 * step.rows) + 1e-6 * static_cast<double>(step.attended + step.context));
}

class TimedExecutor : public FakeExecutor {
 public:
  TimedExecutor(const api::ExecutorLimits& limits, base::TimePoint& now, double factor = 1)
      : FakeExecutor(limits), slowness(factor), now_(now) {}

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    FakeExecutor::run(plan, result);
    result.interrupted = false;
    for (const api::SequenceStep& step : plan.sequences) {
      rows += step.rows();
      shortlists += step.shortlist != nullptr ? 1 : 0;
    }
    const double noise = std::uniform_real_distribution(0.93, 1.07)(random_);
    now_ += std::chrono::duration_cast<base::Duration>(slowness * noise * true_time(StepShape::of(plan)));
  }

  StepCost calibrate() {
    return warm_up(*this, WarmUp::calibrate, [this] { return now_; }).value();
  }

  double slowness;
  int rows = 0;
  int shortlists = 0;

 private:
  base::TimePoint& now_;
  std::minstd_rand random_;
};

// Jobs of different `text` share no page.
inline Job job(int prompt_tokens, int max_tokens, unsigned text) {
  Job made{.prompt = Tokens(prompt_tokens), .max_tokens = max_tokens, .scope = "a"};
  std::mt19937 random(text);
  std::ranges::generate(made.prompt, [&] { return 1 + random() % 199; });
  return made;
}

inline Job job(int prompt_tokens, int max_tokens, api::Tier tier = api::Tier::standard, int tenant = 0) {
  static unsigned text = 1000;
  Job made = job(prompt_tokens, max_tokens, text++);
  made.tier = tier;
  made.tenant = tenant;
  return made;
}

inline Job endless(int prompt_tokens, int tokens, api::Tier tier = api::Tier::standard, int tenant = 0) {
  Job made = job(prompt_tokens, tokens, tier, tenant);
  made.sampling.banned = {0};
  made.may_stop = false;
  return made;
}

// Runs steps as the engine does. Sequences are numbered from 0 as they are admitted.
struct Rig {
  struct Record {
    Job job;
    Tokens reply;
    std::vector<std::pair<api::TokenId, int>> scores;  // of the prompt: a token and its rank
    std::map<int, std::vector<float>> vectors;         // by input
    std::vector<base::TimePoint> times;
    Ending ending = Ending::none;
    bool cancelled = false;
    int cached = 0;
    int drafts = 0;

    bool open() const { return ending == Ending::none && !cancelled; }
    Seconds first_token() const { return times.at(0) - job.received; }
    Seconds longest_gap() const {
      Seconds longest{};
      for (size_t i = 1; i < times.size(); ++i) longest = std::max<Seconds>(longest, times[i] - times[i - 1]);
      return longest;
    }
  };

  explicit Rig(const api::ExecutorLimits& limits = roomy_limits(), const Options& options = {})
      : executor(limits, now), scheduler(limits, options, executor.calibrate()), stop_tokens(options.stop_tokens) {}

  // With `slowness` times the model's time.
  void use_draft_model(const api::ExecutorLimits& limits, double slowness) {
    draft_executor.emplace(limits, now, slowness);
    draft_model.emplace(*draft_executor, draft_executor->calibrate(), [this] { return now; });
    speculator.emplace(&*draft_model);
  }

  std::optional<Refusal> offer(Job added, const std::optional<Tokens>& prediction = std::nullopt) {
    const api::SequenceId id{records.size()};
    if (added.received == base::TimePoint()) added.received = now;
    if (auto refusal = scheduler.add(id, added, now)) return refusal;
    if (prediction) speculator->add(id, Speculator::sources(added, *prediction, true));
    records.emplace_back().job = std::move(added);
    return std::nullopt;
  }

  // It is speculated only if it has a prediction, which may be empty.
  Record& add(Job added, const std::optional<Tokens>& prediction = std::nullopt) {
    MISER_CHECK(!offer(std::move(added), prediction));
    return records.back();
  }

  void cancel(size_t index) {
    EXPECT_EQ(scheduler.cancel(api::SequenceId{index}), records[index].open());
    records[index].cancelled |= records[index].open();
    speculator->end(api::SequenceId{index});
  }

  // `meanwhile` runs between the plan and its commit.
  Rows step(const std::function<void()>& meanwhile = {}) {
    speculator->propose(scheduler.sequences_to_draft(), scheduler.latency());
    const api::StepPlan& plan = scheduler.plan(now);
    Rows rows;
    for (const api::SequenceStep& part : plan.sequences) {
      rows.emplace_back(static_cast<int>(part.id), part.rows());
      rows_computed += part.rows();
    }
    if (meanwhile) meanwhile();
    if (!rows.empty()) executor.run(plan, result);
    for (const SequenceOutput& output : scheduler.commit(result, now)) record(output);
    EXPECT_TRUE(!audits || scheduler.audit());
    return rows;
  }

  // A step in which `arrival` comes after `time`, and which ends there if the scheduler wants that.
  Record& add_during_step(Job arrival, Seconds time) {
    std::atomic<bool> interrupt = false;
    const api::StepPlan& plan = scheduler.plan(now, &interrupt);
    const base::TimePoint start = std::exchange(now, later(now, time));
    Record& added = add(std::move(arrival));
    const base::TimePoint arrived = std::exchange(now, start);
    const bool cut =
        plan.interrupt != nullptr && scheduler.should_interrupt_for(api::SequenceId{records.size() - 1}, arrived);
    executor.run(plan, result);
    result.interrupted = cut;
    now = cut ? arrived : std::max(now, arrived);
    interruptions += cut ? 1 : 0;
    for (const SequenceOutput& output : scheduler.commit(result, now)) record(output);
    EXPECT_TRUE(!audits || scheduler.audit());
    return added;
  }

  void record(const SequenceOutput& output) {
    Record& record = records[static_cast<size_t>(output.id)];
    EXPECT_TRUE(record.open()) << "output after the end";
    if (output.is_prompt_score) {
      EXPECT_TRUE(record.reply.empty()) << "a score after the reply began";
      return record.scores.push_back({output.sampled->chosen.token, output.sampled->rank});
    }
    record.times.push_back(now);
    record.ending = output.ending;
    if (!output.pooled.empty()) {
      EXPECT_TRUE(record.vectors.try_emplace(output.input, output.pooled.begin(), output.pooled.end()).second);
      record.cached += output.cached;
      return;
    }
    record.reply.push_back(output.sampled->chosen.token);
    record.cached = output.cached;
    record.drafts += output.drafts;
    speculator->observe(output.id, record.reply.back());
    if (!record.open()) speculator->end(output.id);
  }

  void run_until(base::TimePoint end) {
    while (now < end && !scheduler.idle()) step();
    now = std::max(now, end);
  }

  // Worked out with no scheduler and no pages.
  Tokens reply_alone(const Job& alone) const {
    Tokens tokens = alone.prompt;
    for (const api::EmbeddingRows& rows : alone.embeddings) std::ranges::copy(rows.values, tokens.begin() + rows.first);
    for (int made = 0; made < alone.max_tokens && std::ssize(tokens) < scheduler.context(); ++made) {
      tokens.push_back(executor.next_token(tokens, alone.sampling));
      if (std::ranges::count(stop_tokens, tokens.back()) > 0) break;
    }
    return {tokens.begin() + std::ssize(alone.prompt), tokens.end()};
  }

  void finish() {
    while (!scheduler.idle()) step();
  }

  void finish_and_check() {
    finish();
    EXPECT_EQ(scheduler.pool().used_pages(), pinned_pages);
    EXPECT_TRUE(!draft_model || draft_model->pool().audit({}));
    for (const Record& record : records) {
      if (!record.job.inputs.empty()) {
        check_vectors(record);
        continue;
      }
      Tokens expected = reply_alone(record.job);
      const bool stops = std::ranges::count(stop_tokens, expected.back()) > 0;
      EXPECT_EQ(record.ending, record.cancelled ? Ending::none : stops ? Ending::stop_token : Ending::length);
      if (record.cancelled) expected.resize(record.reply.size());
      EXPECT_EQ(record.reply, expected);
      check_scores(record);
    }
  }

  void check_vectors(const Record& record) const {
    EXPECT_EQ(record.ending, record.cancelled ? Ending::none : Ending::all_pooled);
    EXPECT_TRUE(record.cancelled || record.vectors.size() == record.job.inputs.size());
    for (const auto& [index, vector] : record.vectors) {
      const auto& [tokens, second_segment] = record.job.inputs.at(index);
      const auto segment = static_cast<float>(std::min<int64_t>(second_segment, std::ssize(tokens)));
      EXPECT_EQ(vector, (std::vector{static_cast<float>(executor.next_token(tokens, {})), segment}));
    }
  }

  void check_scores(const Record& record) const {
    const Job& scored = record.job;
    if (!record.cancelled) {
      EXPECT_EQ(record.scores.size(), scored.sampling.prompt_logprobs < 0 ? 0 : scored.prompt.size() - 1);
    }
    for (size_t known = 1; const auto& score : record.scores) {
      const api::TokenId sampled = executor.next_token(std::span(scored.prompt).first(known), scored.sampling);
      EXPECT_EQ(score, std::pair(scored.prompt.at(known++), sampled));
    }
  }

  base::TimePoint now{1h};
  TimedExecutor executor;
  Scheduler scheduler;
  std::optional<TimedExecutor> draft_executor;
  std::optional<DraftModel> draft_model;
  std::optional<Speculator> speculator{std::in_place};
  Tokens stop_tokens;
  api::StepResult result;
  std::deque<Record> records;
  int rows_computed = 0;
  int pinned_pages = 0;
  int interruptions = 0;
  bool audits = true;
};

}  // namespace miser::schedule
