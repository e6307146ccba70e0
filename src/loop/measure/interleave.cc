#include "loop/measure/interleave.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <vector>

#include "loop/measure/recorder.h"
#include "loop/measure/schedule.h"
#include "loop/measure/traffic.h"
#include "loop/measure/workload/dice.h"

namespace miser::measure {
namespace {

constexpr int64_t kBlockRequestsPerClient = 4;
constexpr double kBlockSeconds = 3;

// Whether the wait for the first token rises along the blocks. Each is too short to show that by itself.
class GrowthInBlocks {
 public:
  void add(std::span<const run::Record> block) {
    std::vector<run::Point> waits;
    for (const run::Record& record : block) {
      const run::Ms first = run::ttft(record);
      if (first && record.turn == 0) waits.push_back({record.planned, *first});
    }
    trend_.add(waits);
    // Each wait of the first half is set against its counterpart in the second.
    const size_t half = (waits.size() + 1) / 2;
    for (size_t i = 0; i + half < waits.size(); ++i) {
      passed_ += waits[i + half].x - waits[i].x;
      grown_ += waits[i + half].y - waits[i].y;
    }
  }

  bool shows() const { return trend_.z() >= run::Trend::kBeyondChance && grown_ >= kLeastGrowth * passed_; }

 private:
  run::Trend trend_;
  double passed_ = 0;
  double grown_ = 0;
};

// One endpoint's blocks, joined into one phase on a clock that stands still during the other's.
class JoinedBlocks {
 public:
  JoinedBlocks(Recorder& recorder, const Workload& workload)
      : recorder_(recorder), workload_(workload), phase_(std::ssize(recorder.run().phases)), start_(recorder.now()) {}

  bool stopped() const { return recorder_.stopped(); }
  double elapsed() const { return elapsed_; }
  void wait_until(double elapsed) { elapsed_ = std::max(elapsed_, elapsed); }

  // `skip` is the number of conversations in the blocks before it.
  void send(const Load& block, int skip) {
    run::Run& run = recorder_.run();
    const size_t first_request = run.requests.size();
    const size_t first_sample = run.metrics.size();
    const run::Phase* phase = send_load(recorder_, workload_.skipping(skip), block);
    if (phase == nullptr) return;
    const double shift = start_ + elapsed_ - phase->start;
    const auto records = std::span(run.requests).subspan(first_request);
    // A server may go on working for a client that has left.
    if (!std::ranges::all_of(records, run::succeeded)) recorder_.await_idle_server();
    for (run::Record& record : records) move_into_phase(record, shift, skip);
    for (size_t i = first_sample; i < run.metrics.size(); ++i) {
      run.metrics[i].at = std::max(run.metrics[i].at + shift, i > 0 ? run.metrics[i - 1].at : 0);
    }
    const bool is_open = block.kind == Load::Kind::open;
    const double planned = is_open ? 1000 * static_cast<double>(block.requests.value_or(0)) / block.rate : 0;
    elapsed_ = std::max(elapsed_ + planned, recorder_.now() + shift - start_);

    if (block.kind != Load::Kind::closed) growth_.add(records);

    run.phases.resize(static_cast<size_t>(phase_) + 1);
    run.main_phase = static_cast<int>(phase_);
    run.phases.back().name = run::Phase::kInterleaved;
    run.phases.back().start = start_;
    run.phases.back().unsustained = growth_.shows();
    run.phases.back().sending_end = records.back().planned;
  }

 private:
  void move_into_phase(run::Record& record, double shift, int skip) const {
    record.phase = static_cast<int>(phase_);
    record.conversation += skip;
    for (double* moment : {&record.planned, &record.sent, &record.ended}) *moment += shift;
    for (run::Ms* moment : {&record.headers, &record.first_answer}) {
      if (*moment) **moment += shift;
    }
    for (run::Chunk& chunk : record.chunks) chunk.at += shift;
  }

  Recorder& recorder_;
  const Workload& workload_;
  int64_t phase_;
  double start_;
  double elapsed_ = 0;
  GrowthInBlocks growth_;
};

// The whole conversations from `skip` on that make up at least `requests`.
Load block_of(Load load, const Workload& workload, int skip, int64_t requests) {
  int conversations = 0;
  int64_t turns = 0;
  const int fewest = load.kind == Load::Kind::closed ? load.concurrency : 1;
  while (turns < requests || conversations < fewest) turns += workload.conversation({}, skip + conversations++).turns();
  load.requests = turns;
  load.conversations = conversations;
  load.duration.reset();
  load.until_judged.reset();
  return load;
}

// `sent` counts the requests of both, for the progress.
void take_turns(std::array<JoinedBlocks, 2>& sides, const Workload& workload, const Load& load, int64_t block_requests,
                int64_t& sent) {
  const int64_t requests = load.requests.value_or(kMaxRequests);
  Dice dice(mixed(workload.options().seed, "order"));
  size_t first = 0;
  int skip = 0;
  for (int round = 0; sent / 2 < requests; ++round) {
    if (load.duration && std::max(sides[0].elapsed(), sides[1].elapsed()) >= *load.duration) return;
    const Load block = block_of(load, workload, skip, std::min(block_requests, requests - sent / 2));
    // Each endpoint goes first once in every two rounds, so that a steady drift favours neither.
    first = round % 2 == 0 ? dice.below(2) : 1 - first;
    for (const size_t side : {first, 1 - first}) {
      sides[side].send(block, skip);
      if (sides[side].stopped()) return;
      sent += block.requests.value_or(0);
    }
    skip += block.conversations.value_or(0);
    if (load.kind == Load::Kind::closed) continue;
    // An open loop keeps one schedule in both runs.
    const double elapsed = std::max(sides[0].elapsed(), sides[1].elapsed());
    for (JoinedBlocks& side : sides) side.wait_until(elapsed);
  }
}

}  // namespace

int64_t usual_block(const Load& load) {
  if (load.kind == Load::Kind::closed) return kBlockRequestsPerClient * load.concurrency;
  return std::max<int64_t>(kBlockRequestsPerClient, std::llround(kBlockSeconds * load.rate));
}

// The second measurement runs inside the first one's sender. Both endpoints are then ready, with their connections
// open, and the second has the prompts that were fitted to the first.
Result<std::array<run::Run, 2>> interleave(const MeasureSide& measure_side, const Plan& plan, int64_t block,
                                           Workload& workload, const Watcher& watcher) {
  MISER_CHECK(plan.load.kind != Load::Kind::sweep && !plan.load.ramp_to && !plan.probes && block > 0);
  int64_t sent = 0;
  std::optional<int64_t> total;
  std::set<std::string> said;
  Watcher of_both = watcher;
  of_both.note = [&](const std::string& sentence) {
    if (said.insert(sentence).second) watcher.note(sentence);
  };
  std::optional<double> begun;
  const Recorder* clock = nullptr;
  of_both.progress = [&](PhaseProgress progress) {
    if (begun) {
      progress.ended += sent;
      progress.requests = total;
      progress.elapsed_ms = clock->now() - *begun;
    }
    watcher.progress(progress);
  };

  std::optional<Result<run::Run>> second;
  Plan first_plan = plan;
  first_plan.sender = [&](Recorder& first_recorder, const Workload& calibrated, const Load& load) {
    if (first_recorder.stopped()) return;
    // Two URLs may lead to one server, whose prefix cache would then favour whichever comes second.
    Workload salted = calibrated.salted_anew();
    Plan second_plan = plan;
    second_plan.sender = [&](Recorder& second_recorder, const Workload& second_workload, const Load&) {
      if (load.requests) total = 2 * *load.requests;
      clock = &first_recorder;
      begun = clock->now();
      std::array sides = {JoinedBlocks(first_recorder, calibrated), JoinedBlocks(second_recorder, second_workload)};
      if (!second_recorder.stopped()) take_turns(sides, calibrated, load, block, sent);
    };
    second = measure_side(1, second_plan, salted, of_both);
  };
  Result<run::Run> first = measure_side(0, first_plan, workload, of_both);
  if (second && !second->ok()) return second->error().within("the second endpoint");
  if (!first.ok()) return first.error().within("the first endpoint");
  if (!second) return invalid("stopped before the second endpoint was measured");

  std::array runs = {*std::move(first), *std::move(*second)};
  // An endpoint that stopped answering is no fault of the other's.
  const std::string why = runs[0].stopped.empty() ? runs[1].stopped : runs[0].stopped;
  for (run::Run& run : runs) {
    if (run.stopped.empty()) run.stopped = why == "errors" ? "interrupt" : why;
  }
  return runs;
}

}  // namespace miser::measure
