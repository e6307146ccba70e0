// The search, with the server's own settings, on a machine whose "real" runs are simulated too.

#include <gtest/gtest.h>

#include <algorithm>

#include "core/base/file.h"
#include "core/run/summary.h"
#include "engine/runner/test_bed.h"
#include "loop/tune/application/model_times.h"
#include "loop/tune/results.h"
#include "loop/tune/session.h"
#include "loop/tune/sim/simulator.h"
#include "loop/tune/start.h"

namespace miser::tune {
namespace {

using Decision = Pass::Decision;
using isolate::Cause;
using measure::Load;
using measure::Range;

constexpr double kRowMs = 0.5;

// A step reads the weights, and then each row costs the same.
StepTimeModel machine(double weights_ms, double slowness) {
  Steps steps;
  for (const int rows : {1, 2, 4, 8, 16, 32, 64, 128, 512}) {
    steps.push_back({{.rows = rows}, base::Seconds(slowness * (weights_ms + kRowMs * (rows - 1)) / 1000)});
  }
  const schedule::StepCost cost = schedule::StepCost::fitted(steps);
  return {cost, {}, cost};
}

class SimulatedTestbed final : public Testbed {
 public:
  // A word is five bytes, and so five tokens.
  measure::WorkloadOptions workload = {.prompt_tokens = Range{60, 60},
                                       .shared_prefix = 0,
                                       .output_tokens = Range{40, 40},
                                       .turns = Range{1, 1},
                                       .calibration = measure::Calibration{.per_word = 5}};
  measure::Plan plan = {.cold_requests = 0};
  std::function<double(const Config&)> real_slowness = [](const Config&) { return 1.1; };
  std::function<double(const Config&, const Slice&)> loss = [](const Config&, const Slice&) { return 0.0; };
  double drift = 1;   // how much slower the machine is after the first run, as its step times show
  Activity activity;  // of every run
  const ServerFactory factory = local_factory();

  Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) override {
    MISER_ASSIGN(run::Run run, run_of(config, slice, real_slowness(config) * (runs_ == 0 ? 1 : drift)));
    elapsed_ms_ += run.requests.back().ended;
    return Trial{fmt::format("{}-{}", ++runs_, label),       config,  slice,
                 std::make_shared<run::Run>(std::move(run)), nullptr, activity};
  }
  Result<run::Run> simulate(const Config& config, const Slice& slice, const Trial& basis) override {
    return run_of(config, slice, basis.name.starts_with("1-") ? 1 : drift);
  }
  Result<Quality> quality(const Config&, const Config& config, const Slice& slice) override {
    return Quality{.before = 0.8, .after = 0.8 - loss(config, slice), .count = 10};
  }
  double elapsed_ms() const override { return elapsed_ms_; }

  Result<run::Run> run_of(const Config& config, const Slice& slice, double slowness) {
    MISER_ASSIGN(const ServerOptions server_options, factory.server_options(config, "test"));
    MISER_ASSIGN(const measure::Workload whole, measure::Workload::load(workload));
    const StepTimeModel times = machine(config.text("quant").starts_with("q4") ? 6 : 10, slowness);
    measure::Plan sliced = plan;
    sliced.load = slice.applied_to(plan.load);
    return tune::simulate(
        server_options,
        {preparer_, {.vocabulary = runner::kVocabulary, .context = 8192, .page_groups = {{.pages = 8192}}}, times, {}},
        sliced, whole.skipping(slice.skip));
  }

 private:
  CallPreparer preparer_{{runner::byte_tokenizer(),
                          *text::ChatTemplate::parse("{% for m in messages %}{{ m.content }}\n{% endfor %}"),
                          {.schedule = {.stop_tokens = {runner::kTurnEnd}}},
                          {runner::kVocabulary, 8192}},
                         {.name = "test"},
                         {}};
  double elapsed_ms_ = 0;
  int runs_ = 0;
};

class Tune : public testing::Test {
 protected:
  static Config config_with(const Values& flags) {
    return {"test", Settings::resolve(tunable_settings(), flags, "")->values()};
  }

  void use_file(const std::string& text) {
    testbed.workload = {.source = testing::TempDir() + "tune_test.jsonl"};
    ASSERT_TRUE(base::write_file(testbed.workload.source, text).ok());
  }

  // A request prefills about 1,000 tokens of instructions and 1,500 of documents, in 1.4 s.
  Tuning tuned_retrieval() {
    use_file(demo_workload(60));
    testbed.plan.load = {.kind = Load::Kind::open, .rate = 0.3, .arrival = measure::Arrival::constant};
    goal.requests = goal.confirm_requests = 6;
    return tuned("ttft.p90=600ms", {{"prefix-cache", {"false"}}});
  }

  Tuning tuned(std::string_view slo, const Values& flags = {}) {
    goal.slo = *run::Slo::parse(slo);
    const Config start = config_with(flags);
    const Traits traits = *traits_of(*measure::Workload::load(testbed.workload), {}, goal.requests, start);
    Result<Tuning> tuning = tune(testbed, testbed.factory.space, traits, start, goal);
    EXPECT_TRUE(tuning.ok()) << tuning.error().message;
    return *std::move(tuning);
  }

  static std::vector<std::string> changes(const Tuning& tuning, Decision decision = Decision::kept) {
    std::vector<std::string> texts;
    for (const Pass& pass : tuning.passes) {
      if (pass.decision == decision) texts.push_back(pass.proposal.change.text());
    }
    return texts;
  }

  using Texts = std::vector<std::string>;

  SimulatedTestbed testbed;
  Goal goal = {.requests = 20, .confirm_requests = 20};
};

TEST_F(Tune, TheSimulatorTakesAsLongAsItsSteps) {
  testbed.workload.prompt_tokens = Range{20, 20};
  const run::Run run = *testbed.run_of(config_with({{"speculate", {"false"}}}), {0, 3}, 1);
  for (const run::Record& record : run.requests) {
    const int prefilled = record.tokens.prompt.value_or(0) - record.tokens.cached.value_or(0);
    EXPECT_NEAR(run::ttft(record).value_or(0), 10 + kRowMs * (prefilled - 1), 0.2);
    EXPECT_NEAR(run::tpot(record).value_or(0), 10, 0.1);
    EXPECT_EQ(record.tokens.output, 40);
  }
}

TEST_F(Tune, TheSimulatorAnswersRepeatsFromTheResponseCache) {
  std::string lines;
  for (const char* temperature : {"0", "0", "1", "1"}) {
    lines += fmt::format("{{\"prompt\": \"Hello\", \"max_tokens\": 5, \"temperature\": {}}}\n", temperature);
  }
  use_file(lines);
  const run::Run run = *testbed.run_of(config_with({{"response-cache", {"true"}}}), {0, 4}, 1);
  std::vector<bool> computed;
  for (const run::Record& record : run.requests) computed.push_back(run::total(record) > 0);
  EXPECT_EQ(computed, (std::vector{true, false, true, true}));
  EXPECT_EQ(run.requests[1].tokens.output, 5);
}

TEST_F(Tune, ExactLeversComeFirstAndTheModelIsLeftAlone) {
  goal.max_quality_loss = 1;
  const Tuning tuning = tuned_retrieval();
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  ASSERT_GE(tuning.passes.size(), 2);
  EXPECT_EQ(tuning.passes[0].proposal.cause, Cause::prefill);
  EXPECT_EQ(changes(tuning)[0], "prefix_cache: true");
  EXPECT_EQ(tuning.passes[1].proposal.change.lever, "keep_documents");
  EXPECT_EQ(tuning.result.config.speed_key(), tuning.trials[0].config.speed_key());
  ASSERT_EQ(tuning.confirmations.size(), 1);
  EXPECT_EQ(tuning.confirmations[0].trial.slice, (Slice{6, 6}));
  EXPECT_TRUE(tuning.confirmations[0].quality.has_value());
}

TEST_F(Tune, AGoodChangeIsKeptThoughTheMachineSlowsDown) {
  testbed.drift = 1.9;
  const Pass pass = tuned_retrieval().passes.at(0);
  const auto figure = [&](const Trial& trial) { return score_of(*trial.run, goal.slo).figure("ttft.p90").value_or(0); };
  ASSERT_GT(figure(pass.after.value_or(pass.before)), figure(pass.before));
  EXPECT_EQ(pass.decision, Decision::kept);
  EXPECT_NEAR(pass.unchanged_ms.value_or(0) / figure(pass.before), 1.9, 0.1);
}

TEST_F(Tune, ACauseThatAloneExceedsTheLimitComesBeforeTheQueue) {
  const Trial untuned = tuned_retrieval().trials.front();
  const Levers levers(testbed.factory.space, {}, goal.slo, *untuned.run);
  const auto answered = [&](double prefill_ms) {
    const isolate::Diagnosis diagnosis = {.cause = Cause::queue,
                                          .limit = "ttft.p90",
                                          .allowed = 600,
                                          .shares = {{Cause::queue, 0.6, 900}, {Cause::prefill, 0.4, prefill_ms}}};
    return Proposer(testbed, levers, {}, untuned, goal.slo).exact(diagnosis)->value_or(Proposal()).cause;
  };
  EXPECT_EQ(answered(601), Cause::prefill);
  EXPECT_EQ(answered(599), Cause::queue);
}

TEST_F(Tune, AMissIsNotUndoneByAnEasierConfirmation) {
  const auto line = [](int letters, char own) {
    return fmt::format("{{\"prompt\": \"{}\", \"max_tokens\": 2}}\n",
                       std::string(600, 's') + std::string(letters, own));
  };
  std::string lines;
  for (char own = 'a'; own < 'a' + 16; ++own) lines += line(own < 'a' + 6 ? 900 : 20, own);
  use_file(lines);
  goal.requests = 6;
  goal.confirm_requests = 10;
  const Tuning tuning = tuned("ttft.p50=200ms", {{"prefix-cache", {"false"}}});
  ASSERT_EQ(tuning.confirmations.size(), 1);
  EXPECT_TRUE(score_of(*tuning.confirmations[0].trial.run, goal.slo).met());
  EXPECT_EQ(tuning.stop, Tuning::Stop::no_lever);
  EXPECT_NE(headline_of(tuning).find("the runs disagree"), std::string::npos);
}

TEST_F(Tune, TheConfirmationSettlesAMissThatMayBeChance) {
  std::string lines;
  for (int i = 0; i < 20; ++i) {
    lines += fmt::format("{{\"prompt\": \"{}\", \"max_tokens\": 2}}\n",
                         std::string(600, 's') + std::string(i < 6 ? 900 : 20, static_cast<char>('a' + i)));
  }
  use_file(lines);
  goal.requests = goal.confirm_requests = 10;
  const Tuning tuning = tuned("ttft.p50=200ms", {{"prefix-cache", {"false"}}});
  ASSERT_TRUE(tuning.confirmations.at(0).missed.has_value());
  EXPECT_EQ(is_met(tuning), true);
  EXPECT_NE(base::to_text(to_json(tuning, std::nullopt)["doubts"]).find("chance explains"), std::string::npos);
}

TEST_F(Tune, ACacheIsKeptOnlyIfItActed) {
  std::string lines;
  for (int i = 0; i < 40; ++i) lines += "{\"prompt\": \"Hello\", \"max_tokens\": 50, \"temperature\": 0}\n";
  use_file(lines);
  testbed.activity.reused = 19;
  EXPECT_EQ(changes(tuned("total.p50=50ms")), Texts{"response_cache: true"});
  testbed.activity.reused = 0;
  const Tuning idle = tuned("total.p50=50ms");
  EXPECT_EQ(idle.passes.at(0).decision, Decision::never_acted);
  EXPECT_FALSE(idle.result.config.on("response-cache"));
}

TEST_F(Tune, OnlyRepeatsThatTheCacheStoresCount) {
  const auto repeats = [&](std::string_view more, const Values& flags = {}) {
    use_file(
        fmt::format("{{\"body\": {{\"messages\": [{{\"role\": \"user\", \"content\": \"Hi\"}}], {0}}}}}\n"
                    "{{\"body\": {{\"messages\": [{{\"role\": \"user\", \"content\": \"Hi\"}}], {0}}}}}\n",
                    more));
    const Traits traits = *traits_of(*measure::Workload::load(testbed.workload), {}, 2, config_with(flags));
    EXPECT_NE(traits.repeats, traits.unstored_repeats);
    return traits.repeats;
  };
  EXPECT_TRUE(repeats(R"("temperature": 0)"));
  EXPECT_TRUE(repeats(R"("temperature": 1, "seed": 7)"));
  EXPECT_FALSE(repeats(R"("temperature": 1)"));
  EXPECT_TRUE(repeats(R"("temperature": 1)", {{"response-cache-sampled", {"true"}}}));
}

TEST(TuneApplication, RequestsThatShareAReplyEachGetTheirCall) {
  run::Run loaded;
  std::vector<run::Record> calls;
  for (const double sent : {0.0, 300.0, 600.0}) {
    loaded.requests.push_back({.planned = sent, .sent = sent, .chunks = {{1002}}, .ended = 1502 + sent / 100});
    calls.push_back({.sent = sent + 5, .chunks = {{1000}}, .ended = 1500 + sent / 1000});
  }
  EXPECT_TRUE(add_model_times(calls, 0, loaded).guessed);
  EXPECT_LT(own_time(loaded, 100).value_or(1000), 10);
}

TEST(TuneApplication, AGuessedTailOfOwnTimeIsNotBlamed) {
  run::Run loaded;
  for (int i = 0; i < 20; ++i) {
    loaded.requests.push_back({.chunks = {{1000}}, .ended = 1000});
    loaded.requests.back().server.stages = {{"application", i < 3 ? 900.0 : 13.0}};
  }
  Trial trial = {.run = std::make_shared<run::Run>(loaded)};
  const isolate::Diagnosis diagnosis = {
      .cause = Cause::application, .limit = "ttft.p95", .measured = 1000, .allowed = 800};
  const run::Slo slo = *run::Slo::parse("ttft.p95=800ms");
  EXPECT_TRUE(own_time_explains(trial, diagnosis, slo));
  trial.activity.guessed = true;
  EXPECT_FALSE(own_time_explains(trial, diagnosis, slo));
}

TEST_F(Tune, WithoutAQualityBudgetNoAnswerChanges) {
  const Tuning tuning = tuned_retrieval();
  EXPECT_EQ(tuning.stop, Tuning::Stop::no_lever);
  EXPECT_TRUE(std::ranges::none_of(tuning.passes, [](const Pass& pass) { return pass.proposal.change.lossy; }));
  EXPECT_EQ(tuning.hint.value_or(Proposal()).change.lever, "keep_documents");
}

TEST_F(Tune, AChangeOverTheQualityBudgetIsUndoneAndNoStrongerOneIsTried) {
  goal.max_quality_loss = 0.05;
  testbed.loss = [](const Config& config, const Slice&) { return config.number("keep-documents") < 6 ? 0.06 : 0.05; };
  const Tuning tuning = tuned_retrieval();
  EXPECT_EQ(tuning.stop, Tuning::Stop::no_lever);
  EXPECT_EQ(tuning.result.config.text("keep-documents"), "6");
  const Texts undone = changes(tuning, Decision::over_budget);
  EXPECT_FALSE(undone.empty());
  EXPECT_TRUE(std::ranges::is_sorted(undone));
}

TEST_F(Tune, ALossThatOnlyUnseenRequestsShowIsWithdrawn) {
  goal.max_quality_loss = 0.05;
  testbed.loss = [](const Config&, const Slice& slice) { return slice.skip > 0 ? 0.5 : 0; };
  const Tuning tuning = tuned_retrieval();
  EXPECT_NE(tuning.stop, Tuning::Stop::met);
  EXPECT_FALSE(changes(tuning, Decision::withdrawn).empty());
  EXPECT_EQ(tuning.result.config.text("keep-documents"), "");
  EXPECT_EQ(tuned_config(tuning, {}).find("keep_documents"), std::string::npos);
}

TEST_F(Tune, AChangeThatOnlyTheSimulatorLikesIsUndone) {
  testbed.real_slowness = [](const Config& config) { return config.on("prefix-cache") ? 1.5 : 1; };
  const Tuning tuning = tuned_retrieval();
  EXPECT_EQ(changes(tuning, Decision::no_gain), Texts{"prefix_cache: true"});
  EXPECT_FALSE(tuning.result.config.on("prefix-cache"));
}

TEST_F(Tune, SlowRepliesGetFewerBits) {
  goal.max_quality_loss = 0.1;
  const Tuning tuning = tuned("total.p95=400ms");
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  EXPECT_EQ(changes(tuning), Texts{"quant: q4_k"});
  EXPECT_EQ(tuning.passes.at(0).proposal.cause, Cause::decode);
}

TEST_F(Tune, BurstsGetMoreSequences) {
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 1.5, .arrival = measure::Arrival::bursty};
  const Tuning tuning = tuned("ttft.p95=600ms", {{"max-sequences", {"1"}}});
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  EXPECT_EQ(changes(tuning), Texts{"max_sequences: 64"});
  EXPECT_EQ(tuning.passes.at(0).proposal.cause, Cause::queue);
}

TEST_F(Tune, StallsGetAStepBudget) {
  testbed.workload.prompt_tokens = Range{50, 600};
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 1};
  const Tuning tuning = tuned("itl.p99=30ms");
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  ASSERT_EQ(tuning.passes.size(), 1);
  EXPECT_EQ(tuning.passes[0].proposal.cause, Cause::batching);
  EXPECT_EQ(tuning.passes[0].proposal.change.lever, "step_budget");
}

TEST_F(Tune, RefusingIsNoWayToMeetATarget) {
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 1.5};
  const Tuning tuning = tuned("ttft.p50=5s,errors=100%", {{"max-sequences", {"1"}}, {"max-queue", {"0"}}});
  const SloScore untuned = score_of(*tuning.trials[0].run, goal.slo);
  EXPECT_EQ(untuned.verdict.met, true);
  EXPECT_FALSE(untuned.met());
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  EXPECT_EQ(score_of(*tuning.result.run, goal.slo).refused, 0);
}

TEST_F(Tune, ATargetThatIsMetChangesNothing) {
  goal.max_quality_loss = 1;
  const Tuning tuning = tuned("chat", {{"prefix-cache", {"false"}}});
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  EXPECT_TRUE(tuning.passes.empty());
  EXPECT_EQ(tuning.result.config, tuning.trials[0].config);
}

TEST_F(Tune, AMissOnUnseenRequestsIsTunedAway) {
  std::string lines;
  for (int i = 0; i < 60; ++i)
    lines += fmt::format("{{\"prompt\": \"{}\", \"max_tokens\": {}}}\n", i, i < 20 ? 2 : 100);
  use_file(lines);
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 2};
  const Tuning tuning = tuned("ttft.p95=300ms", {{"max-sequences", {"1"}}});
  EXPECT_EQ(tuning.stop, Tuning::Stop::met);
  ASSERT_EQ(tuning.confirmations.size(), 2);
  EXPECT_EQ(tuning.passes.at(0).before.slice.skip, 20);
  EXPECT_EQ(tuning.confirmations[1].trial.slice.skip, 40);
}

TEST_F(Tune, NothingIsTriedAfterTheTimeBudget) {
  goal.time_budget_ms = 1;
  const Tuning tuning = tuned_retrieval();
  EXPECT_EQ(tuning.stop, Tuning::Stop::time_budget);
  EXPECT_EQ(tuning.trials.size(), 1);
}

TEST_F(Tune, TooMuchLoadGetsAdmissionAndACapacityPlan) {
  testbed.workload.prompt_tokens = Range{400, 400};
  testbed.workload.output_tokens = Range{1, 1};
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 10, .arrival = measure::Arrival::constant};
  goal.requests = 60;
  const Tuning tuning = tuned("ttft.p95=600ms");
  EXPECT_EQ(tuning.stop, Tuning::Stop::no_lever);
  EXPECT_EQ(tuning.result.config.text("slo"), "ttft.p95=600ms");
  EXPECT_GT(score_of(*tuning.result.run, goal.slo).goodput, 2 * score_of(*tuning.trials[0].run, goal.slo).goodput);

  // The rows alone take this long, and reading the weights adds a tenth.
  const Capacity plan = tuning.capacity.value_or(Capacity());
  const double most = 1000 / (1.1 * kRowMs * plan.prompt_tokens);
  EXPECT_TRUE(plan.confirmed && !plan.alone);
  EXPECT_LT(plan.rate, most);
  EXPECT_GT(plan.rate, 0.7 * most);
  EXPECT_EQ(plan.replicas, std::ceil(10 / plan.rate));
}

TEST_F(Tune, ATargetThatALoneRequestMissesIsRelaxedInThePlan) {
  testbed.plan.load = {.kind = Load::Kind::open, .rate = 20};
  const Capacity plan = tuned("ttft.p95=1ms").capacity.value_or(Capacity());
  ASSERT_TRUE(plan.alone.has_value());
  EXPECT_NEAR(plan.slo.limits.at(0).ms, 2 * (10 + kRowMs * plan.prompt_tokens), 25);
  EXPECT_GT(plan.replicas, 1);
}

}  // namespace
}  // namespace miser::tune
