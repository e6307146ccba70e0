#pragma once

// For tests: runs with known times.

#include <algorithm>
#include <utility>

#include "core/run/run.h"

namespace miser::run {

// One request as it really went, in milliseconds.
struct TestRequest {
  double at = 0;  // planned
  double lag = 0;
  double network = 1;  // the round trip
  double application = 0;
  double queue = 0;
  double prefill = 20;
  double gap = 10;
  int prompt_tokens = 100;
  int output_tokens = 8;  // one a chunk
  Outcome outcome = Outcome::ok;
  int phase = 0;
};

// Which of its times the server states.
enum class Stated {
  nothing,
  no_queue,    // prefill and decode, as llama.cpp does
  everything,  // also the queue, and the application's time as a stage named "retrieval"
};

inline Record test_record(const TestRequest& request, Stated stated = Stated::everything) {
  Record record{.phase = request.phase, .planned = request.at, .sent = request.at + request.lag};
  record.outcome = request.outcome;
  record.connection.reused = true;
  record.prompt.question = int64_t{4} * request.prompt_tokens;
  record.tokens = {.planned_prompt = request.prompt_tokens, .planned_output = request.output_tokens};
  record.ended = record.sent + request.network;
  if (request.outcome != Outcome::ok) {
    record.error = "the server gave no reply";
    return record;
  }
  const double first = record.sent + request.network + request.application + request.queue + request.prefill;
  for (int i = 0; i < request.output_tokens; ++i) record.chunks.push_back({.at = first + i * request.gap});
  record.headers = record.first_answer = first;
  record.ended = record.chunks.empty() ? first : record.chunks.back().at;
  record.status = 200;
  record.finish_reason = "length";
  record.tokens.prompt = request.prompt_tokens;
  record.tokens.output = request.output_tokens;
  if (stated == Stated::nothing) return record;
  record.server = {.prefill = request.prefill, .decode = record.ended - first};
  if (stated == Stated::no_queue) return record;
  record.server.queue = request.queue;
  if (request.application > 0) record.server.stages.push_back({"retrieval", request.application});
  return record;
}

// Sorts the records, and gives each phase that they name its times. Every phase is a load; the main one is the first.
inline Run test_run(std::vector<Record> records, double round_trip = 1) {
  Run run{.started = "2025-01-01T00:00:00Z", .miser_version = "0.1.0", .workload_hash = "test"};
  run.endpoint = {.url = "http://127.0.0.1:8080", .api = "chat", .model = "test"};
  run.endpoint.round_trips_ms.assign(5, round_trip);
  std::ranges::stable_sort(records, {}, &Record::planned);
  run.phases.resize(1);
  std::vector<bool> begun;
  for (const Record& record : records) {
    const auto index = static_cast<size_t>(record.phase);
    run.phases.resize(std::max(run.phases.size(), index + 1));
    begun.resize(run.phases.size());
    if (!begun[index]) run.phases[index].start = record.planned;
    begun[index] = true;
    run.phases[index].sending_end = record.planned;
  }
  run.requests = std::move(records);
  return run;
}

// `count` requests, `interval` apart, each as shape(index, request) leaves it.
template <class Shape>
Run test_run(int count, double interval, Stated stated, Shape shape) {
  std::vector<Record> records;
  double round_trip = 1;
  for (int i = 0; i < count; ++i) {
    TestRequest request{.at = i * interval};
    shape(i, request);
    records.push_back(test_record(request, stated));
    records.back().conversation = i;
    round_trip = i == 0 ? request.network : std::min(round_trip, request.network);
  }
  Run run = test_run(std::move(records), round_trip);
  if (interval > 0) run.phases[0].rate = 1000 / interval;
  return run;
}

}  // namespace miser::run
