#include "loop/measure/probes.h"

#include <algorithm>

#include "core/api/request.h"
#include "loop/measure/spending.h"

namespace miser::measure {
namespace {

using PhaseKind = run::Phase::Kind;

constexpr double kSeriesMs = 8000;
constexpr int kColdRequests = 3;
constexpr int kShortPromptTokens = 8;
constexpr int kShortReplyTokens = 16;
constexpr int kShortProbes = 8;
constexpr int kProbedLengths = 4;
constexpr int kLengthRounds = 2;
constexpr int kLeastLongPromptTokens = 256;  // less would not show a slope
constexpr int kAloneProbes = 6;
constexpr int kIdleProbes = 2;

enum ProbeNumber { kShortNumber, kLengthsNumber, kAloneNumber, kIdleNumber };

std::vector<Turn> first_turns(const Workload& workload, Stream stream, int count) {
  std::vector<Turn> turns;
  turns.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) turns.push_back(workload.conversation(stream, i).next());
  return turns;
}

std::vector<Turn> short_turns(const Workload& workload, int number, int count) {
  std::vector<Turn> turns;
  turns.reserve(static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) {
    turns.push_back(workload.probe({PhaseKind::probe, number}, i, kShortPromptTokens, kShortReplyTokens));
  }
  return turns;
}

// The longest goes first, so that even a series that is cut short spans the workload.
std::vector<Turn> length_turns(const Workload& workload, std::optional<int> context) {
  int longest = std::max(kLeastLongPromptTokens, sample_workload(workload).long_prompt_tokens);
  if (context) longest = std::min(longest, *context * 3 / 4);
  std::vector<Turn> turns;
  for (int i = 0; i < kProbedLengths * kLengthRounds; ++i) {
    const int tokens = std::max(kShortPromptTokens, longest >> (i % kProbedLengths));
    turns.push_back(workload.probe({PhaseKind::probe, kLengthsNumber}, i, tokens, 2));
  }
  return turns;
}

}  // namespace

Series cold_series(const Plan& plan, const Workload& workload) {
  return {{.kind = PhaseKind::cold},
          first_turns(workload, {PhaseKind::cold}, plan.cold_requests.value_or(kColdRequests)),
          static_cast<size_t>(plan.cold_requests.value_or(1))};
}

Series calibration_series(const Workload& workload) {
  Series series{{PhaseKind::probe, "calibration"}};
  for (Call& call : workload.calibration_calls()) {
    const auto tokens = static_cast<int>(call.prompt_bytes() / api::kBytesPerToken);
    series.turns.push_back({.call = std::move(call), .prompt_tokens = tokens});
  }
  return series;
}

std::vector<Series> probe_series(const Workload& workload, std::optional<int> context) {
  return {
      {{PhaseKind::probe, "short"}, short_turns(workload, kShortNumber, kShortProbes), 3},
      {{PhaseKind::probe, "lengths"}, length_turns(workload, context), kProbedLengths},
      {{PhaseKind::probe, "alone"}, first_turns(workload, {PhaseKind::probe, kAloneNumber}, kAloneProbes), 2},
  };
}

Series idle_series(const Plan& plan, const Workload& workload) {
  const int count = plan.idle_ms > 0 ? kIdleProbes : 0;
  return {{PhaseKind::probe, "after_idle"}, short_turns(workload, kIdleNumber, count), 1, plan.idle_ms};
}

void send_series(Recorder& recorder, const Series& series) {
  const double start = recorder.begin(series.phase, std::ssize(series.turns));
  for (size_t i = 0; i < series.turns.size() && (i < series.fewest || recorder.now() - start < kSeriesMs); ++i) {
    if (series.pause_ms > 0) recorder.pause(series.pause_ms);
    Turn turn = series.turns[i];
    turn.record.conversation = static_cast<int>(i);
    recorder.ask(turn);
  }
  recorder.end();
}

}  // namespace miser::measure
