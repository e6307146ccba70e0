#pragma once

// For tests: a client whose endpoint and clock are simulated.

#include <algorithm>
#include <list>

#include "loop/measure/virtual_time.h"

namespace miser::measure {

class VirtualClient final : public VirtualTime {
 public:
  // The endpoint.
  size_t slots = 1'000'000;  // the others wait, in order
  double first_ms = 50;
  double gap_ms = 10;
  double slowdown = 0;  // of a request's gaps, for each other one that is running when it starts
  int prompt_tokens_factor = 1;
  std::function<void(size_t nth, Reply& reply)> spoil;  // may turn a call into a failure, which ends at once

  // The client: it does nothing in between.
  double frozen_from = 0;
  double frozen_until = 0;

  std::vector<Call> calls;
  size_t most_open = 0;

  void start(const Call& call, run::Record record, std::function<void(Reply)> done) override {
    record.sent = record.ended = now();
    Reply reply{std::move(record), fmt::format("reply {}.", calls.size())};
    if (spoil) spoil(calls.size(), reply);
    calls.push_back(call);
    if (reply.record.outcome != run::Outcome::ok) {
      at(now(), [reply, done] { done(reply); });
      return;
    }
    waiting_.push_back({call, std::move(reply), std::move(done)});
    most_open = std::max(most_open, waiting_.size() + running_.size());
    admit();
  }

  void interrupt() override {
    running_.splice(running_.end(), waiting_);
    for (auto open = running_.begin(); open != running_.end(); ++open) {
      cancel(open->ending);
      std::erase_if(open->reply.record.chunks, [this](const run::Chunk& chunk) { return chunk.at > now(); });
      open->reply.record.outcome = run::Outcome::interrupted;
      open->ending = at(now(), [this, open] { end(open); });
    }
  }

  void scrape(std::function<void(std::optional<run::MetricsSample>)> done) override {
    at(now() + 1,
       [this, done] { done(run::MetricsSample{now(), {{"running", static_cast<double>(running_.size())}}}); });
  }

  double longest_stall_ms() const override { return frozen_until - frozen_from; }

 private:
  struct Open {
    Call call;
    Reply reply;
    std::function<void(Reply)> done;
    Timer ending = 0;
  };

  double waking(double due) const override { return due >= frozen_from && due < frozen_until ? frozen_until : due; }

  void admit() {
    if (waiting_.empty() || running_.size() >= slots) return;
    const double gap = gap_ms * (1 + slowdown * static_cast<double>(running_.size()));
    const auto open = waiting_.begin();
    running_.splice(running_.end(), waiting_, open);
    run::Record& record = open->reply.record;
    const int chunks = open->call.cancel_after_chunks.value_or(open->call.max_tokens.value_or(1));
    if (open->call.cancel_after_chunks) record.outcome = run::Outcome::cancelled;
    for (int i = 0; i < chunks; ++i) record.chunks.push_back({.at = now() + first_ms + i * gap});
    record.first_answer = now() + first_ms;
    record.tokens.prompt = record.tokens.planned_prompt.value_or(100) * prompt_tokens_factor;
    record.tokens.output = chunks;
    open->ending = at(record.chunks.back().at, [this, open] { end(open); });
  }

  void end(std::list<Open>::iterator place) {
    Open open = std::move(*place);
    running_.erase(place);
    admit();
    open.reply.record.ended = now();
    open.done(std::move(open.reply));
  }

  std::list<Open> waiting_;
  std::list<Open> running_;
};

}  // namespace miser::measure
