#pragma once

// For tests: a continuous-batching server, the path to it and its clients, on virtual time. It has mechanisms only,
// and knows nothing of causes. Times are milliseconds.

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numbers>
#include <random>

#include "core/run/test_runs.h"

namespace miser::isolate {

// The standard library's distributions differ between its makers; its engines do not.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }
  double scale(double low, double high) { return low * std::pow(high / low, between(0, 1)); }
  int count(int low, int high) { return static_cast<int>(between(low, high + 1)); }
  bool chance(double p) { return between(0, 1) < p; }
  double exponential() { return -std::log(1 - between(0, 1)); }
  // Log-normal, with a median of 1.
  double noise(double sigma) {
    const double radius = std::sqrt(2 * exponential());
    return std::exp(sigma * radius * std::cos(between(0, 2 * std::numbers::pi)));
  }

 private:
  std::mt19937_64 engine_;
};

struct World {
  // The server.
  int slots = 64;
  int max_queue = 1 << 20;
  double step = 20;          // of one stream alone
  double per_stream = 0.03;  // what each further stream adds to a step, as a share
  double per_token = 0.2;    // of a prompt
  int chunk = 64;            // prompt tokens in a step that also writes replies
  bool caches = true;        // the system text
  double wake = 0;           // to load the model: at first, and after `sleeps_after` without work
  double sleeps_after = 1e12;
  double warm_up = 0;  // for each of the first `warm_up_requests`
  int warm_up_requests = 0;
  double failures = 0;  // the share of requests
  double noise = 0.05;
  run::Stated stated = run::Stated::nothing;
  bool states_cached = false;

  // The path.
  double round_trip = 1;
  int buffer = 1;  // chunks that a proxy collects before it passes them on
  double retrieval = 0;
  double retrieval_noise = 0;
  double stalls = 0;  // the share of requests that are held for `stall` on the way, or all by a skewed time if it is 1
  double stall = 0;
  double hedge_after = 1e12;
  double cache_hits = 0;      // the share of prompts that are cached, which the server does not report
  double hit_saves = 1;       // the share of such a prompt
  double freeze = 0;          // nothing is let in for this long, at the end of every 8 s
  double pace = 0;            // the least time between two admissions
  double allowed_rate = 1e9;  // requests a second, by a token bucket of five
  double lag = 0;             // of the sender, at most

  // The traffic.
  int requests = 80;
  double rate = 1;       // a second, in an open loop
  int clients = 0;       // or a closed loop
  double strangers = 0;  // other people's requests for each of ours
  int system = 0;        // tokens that every prompt starts with
  double prompt = 200;   // the median of the rest
  double prompt_noise = 0.4;
  double output = 30;
  double output_noise = 0.3;
  double reasoning = 0;  // the share of the output
  bool streamed = true;
  bool embeddings = false;
  bool probes = false;
};

class Simulator {
 public:
  // Equal seeds give equal traffic, whatever the server and the path.
  Simulator(const World& world, uint64_t seed) : world_(world), traffic_(seed), dice_(~seed) {}

  // One load phase for each of the factors on the rate.
  run::Run measure(const std::vector<double>& rate_factors = {1}) {
    run_.endpoint = {.url = "http://127.0.0.1:8080", .api = world_.embeddings ? "embeddings" : "chat", .model = "m"};
    run_.endpoint.streamed = world_.streamed;
    for (int i = 0; i < 5; ++i) run_.endpoint.round_trips_ms.push_back(world_.round_trip * dice_.noise(0.05));
    one_by_one({.kind = run::Phase::Kind::cold}, {draw(), draw(), draw()});
    if (world_.probes) probe();
    run_.main_phase = static_cast<int>(run_.phases.size());
    for (const double factor : rate_factors) load(world_.rate * factor);
    if (world_.probes) {
      now_ += 5000;
      one_by_one({run::Phase::Kind::probe, "after_idle"}, {{8, 0, world_.embeddings ? 1 : 16}});
    }
    std::ranges::stable_sort(run_.requests, {}, &run::Record::planned);
    return run_;
  }

 private:
  struct Job {
    int own = 0;  // prompt tokens after the system text
    int system = 0;
    int output = 0;
    bool stranger = false;
    int to_read = 0;
    int read = 0;
    double planned = 0;
    double sent = 0;
    double retrieval = 0;
    double arrived = 0;
    double admitted = 0;
    std::vector<double> tokens;
  };

  Job draw() {
    const auto length = [this](double median, double noise) {
      return std::max(2, static_cast<int>(median * std::min(traffic_.noise(noise), 8.0)));
    };
    const int own = length(world_.prompt, world_.prompt_noise);
    return {own, world_.system, world_.embeddings ? 1 : length(world_.output, world_.output_noise)};
  }

  void probe() {
    const auto phase = [](const char* name) { return run::Phase{.kind = run::Phase::Kind::probe, .name = name}; };
    one_by_one(phase("short"), std::deque<Job>(4, {8, 0, world_.embeddings ? 1 : 16}));
    std::deque<Job> lengths;
    for (const double part : {0.25, 0.5, 1.0, 1.5}) {
      lengths.push_back({static_cast<int>(part * (world_.prompt + world_.system)) + 1, 0, world_.embeddings ? 1 : 2});
    }
    one_by_one(phase("lengths"), lengths);
    one_by_one(phase("alone"), {draw(), draw(), draw()});
  }

  void one_by_one(run::Phase phase, std::deque<Job> jobs, int clients = 1) {
    phase.start = now_;
    run_.phases.push_back(phase);
    unsent_ = std::move(jobs);
    for (int i = 0; i < clients; ++i) send_next(now_);
    serve();
  }

  void load(double rate) {
    std::deque<Job> jobs;
    for (int i = 0; i < world_.requests; ++i) jobs.push_back(draw());
    if (world_.clients > 0) return one_by_one({.concurrency = world_.clients}, jobs, world_.clients);
    run_.phases.push_back({.rate = rate, .start = now_});
    double at = now_;
    for (size_t i = 0; i < jobs.size();) {
      const bool stranger = traffic_.chance(world_.strangers / (1 + world_.strangers));
      Job job = stranger ? draw() : jobs[i++];
      job.stranger = stranger;
      send(job, at += traffic_.exponential() * 1000 / rate);
    }
    serve();
  }

  void send_next(double at) {
    if (unsent_.empty()) return;
    send(unsent_.front(), at);
    unsent_.pop_front();
  }

  void send(Job job, double at) {
    const bool loaded = run_.phases.back().kind == run::Phase::Kind::load;
    run_.phases.back().sending_end = job.planned = at;
    job.sent = at + 0.1 + (loaded ? world_.lag * dice_.between(0, 1) : 0);
    job.retrieval = world_.retrieval * dice_.noise(world_.retrieval_noise);
    job.arrived = job.sent + world_.round_trip / 2 * dice_.noise(0.1) + job.retrieval;
    const auto held = [this] {
      if (world_.stalls >= 1) return world_.stall * std::pow(dice_.exponential(), 1.5) / 5;
      return world_.stalls > 0 && dice_.chance(world_.stalls) ? world_.stall * dice_.noise(0.1) : 0;
    };
    const double first_try = held();
    job.arrived += std::min(first_try, world_.hedge_after + held());
    constexpr double kFreezePeriod = 8000;
    if (const double left = kFreezePeriod - std::fmod(job.arrived, kFreezePeriod); left < world_.freeze)
      job.arrived += left;
    if (world_.pace > 0) let_in_ = job.arrived = std::max(job.arrived, let_in_ + world_.pace);
    const double warming = sent_++ < world_.warm_up_requests ? world_.warm_up * dice_.noise(0.15) : 0;
    on_the_way_.emplace(job.arrived + warming, job);
  }

  void serve() {
    while (!on_the_way_.empty() || !waiting_.empty() || !running_.empty()) {
      if (waiting_.empty() && running_.empty()) {
        now_ = std::max(now_, on_the_way_.begin()->first);
        if (now_ - worked_ > world_.sleeps_after) now_ += world_.wake * dice_.noise(0.1);
      }
      admit();
      if (!running_.empty()) step();
      worked_ = now_;
    }
  }

  void admit() {
    while (!on_the_way_.empty() && on_the_way_.begin()->first <= now_) {
      const Job job = on_the_way_.extract(on_the_way_.begin()).mapped();
      bucket_ = std::min(bucket_ + (now_ - std::exchange(refilled_, now_)) * world_.allowed_rate / 1000, 5.0);
      if (world_.allowed_rate < 1e9 && run_.phases.back().kind == run::Phase::Kind::load && bucket_-- < 1) {
        ++bucket_;
        finish(job, run::Outcome::refused, "rate_limit_exceeded");
      } else if (std::ssize(waiting_) + std::ssize(running_) >= world_.slots + world_.max_queue) {
        finish(job, run::Outcome::refused, "queue_full");
      } else if (dice_.chance(world_.failures)) {
        finish(job, run::Outcome::http);
      } else {
        waiting_.push_back(job);
      }
    }
    for (; !waiting_.empty() && std::ssize(running_) < world_.slots; waiting_.pop_front()) {
      Job& job = running_.emplace_back(waiting_.front());
      job.admitted = now_;
      job.to_read = job.own + (world_.caches && system_read_ ? 0 : job.system);
      if (world_.cache_hits > 0 && dice_.chance(world_.cache_hits))
        job.to_read = std::max(static_cast<int>(job.to_read * (1 - world_.hit_saves)), 1);
      system_read_ = system_read_ || job.system > 0;
    }
  }

  void step() {
    constexpr double kAttentionTokens = 16000;  // the depth at which a prompt token costs double
    const auto streams = std::ranges::count_if(running_, [](const Job& job) { return !job.tokens.empty(); });
    int budget = streams > 0 ? world_.chunk : std::max(world_.chunk, 2048);
    double ms = world_.step * (1 + world_.per_stream * static_cast<double>(std::max<int64_t>(streams - 1, 0)));
    for (Job& job : running_) {
      const int tokens = std::min(budget, job.to_read - job.read);
      ms += tokens * world_.per_token * (1 + (job.read + tokens / 2.0) / kAttentionTokens);
      job.read += tokens;
      budget -= tokens;
    }
    now_ += ms * dice_.noise(world_.noise) * (dice_.chance(0.002) ? 3 : 1);
    for (Job& job : running_) {
      if (job.read == job.to_read) job.tokens.push_back(now_);
      if (std::ssize(job.tokens) == job.output) finish(job, run::Outcome::ok);
    }
    std::erase_if(running_, [](const Job& job) { return std::ssize(job.tokens) == job.output; });
  }

  void deliver(const Job& job, run::Record& record) {
    const size_t count = job.tokens.size();
    const auto burst = world_.streamed ? static_cast<size_t>(world_.buffer) : count;
    const double way_back = world_.round_trip / 2 * dice_.noise(0.1);
    for (size_t i = world_.streamed ? 0 : count - 1; i < count; ++i) {
      const double passed_on = job.tokens[std::min(i / burst * burst + burst, count) - 1];
      record.chunks.push_back({std::max(passed_on + way_back + dice_.between(0, 0.1), record.ended)});
      record.ended = record.chunks.back().at;
    }
    const auto thoughts = static_cast<size_t>(world_.reasoning * static_cast<double>(record.chunks.size()));
    record.first_answer = record.chunks[thoughts].at;
    record.tokens.prompt = job.own + job.system;
    if (!world_.embeddings) record.tokens.output = job.output;
    if (world_.states_cached) record.tokens.cached = job.own + job.system - job.to_read;
    if (world_.stated == run::Stated::nothing) return;
    record.server = {.prefill = job.tokens[0] - job.admitted, .decode = job.tokens.back() - job.tokens[0]};
    if (world_.stated == run::Stated::no_queue) return;
    record.server.queue = job.admitted - job.arrived;
    record.server.total = job.tokens.back() - job.arrived;
    if (job.retrieval > 0) record.server.stages.push_back({"retrieval", job.retrieval});
  }

  void finish(const Job& job, run::Outcome outcome, const char* code = "") {
    if (job.stranger) return;
    run::Record record{.phase = static_cast<int>(run_.phases.size()) - 1, .planned = job.planned, .sent = job.sent};
    record.outcome = outcome;
    record.error_code = code;
    record.status = outcome == run::Outcome::ok ? 200 : outcome == run::Outcome::refused ? 429 : 500;
    record.connection.reused = true;
    const int64_t system_bytes = int64_t{4} * job.system;
    record.prompt = {.system = system_bytes, .question = int64_t{4} * job.own};
    record.prompt.repeated = run_.requests.empty() ? 0 : system_bytes;
    if (outcome == run::Outcome::ok) {
      deliver(job, record);
    } else {
      record.ended = now_ + world_.round_trip / 2;
    }
    run_.requests.push_back(record);
    send_next(record.ended);
  }

  const World world_;
  Dice traffic_;
  Dice dice_;
  run::Run run_;
  double now_ = 0;
  double worked_ = -1e15;
  double let_in_ = -1e15;
  double bucket_ = 5;
  double refilled_ = 0;
  int sent_ = 0;
  bool system_read_ = false;
  std::deque<Job> unsent_;
  std::multimap<double, Job> on_the_way_;
  std::deque<Job> waiting_;
  std::vector<Job> running_;
};

}  // namespace miser::isolate
