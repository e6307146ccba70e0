#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/base/result.h"
#include "core/run/record.h"
#include "core/run/run.h"
#include "loop/measure/client/call.h"
#include "loop/measure/client/discovery.h"
#include "loop/measure/client/target.h"

namespace miser::measure {

struct Reply {
  run::Record record;
  std::string text;  // the answer, without reasoning
  // The key, the model's name, the URL or the certificate is wrong, so every other call would fail in the same way.
  bool hopeless = false;
};

// Sends calls to one endpoint, any number at once, and times their replies. One thread uses it. Callbacks run inside
// run(), never inside the function that was given them, and may use every function but run(). They hold up the stamps
// of other replies, so they should be brief. Moments are milliseconds since the clock started.
// It is an interface so that a schedule can be tested on virtual time.
class Client {
 public:
  using Timer = uint64_t;

  // Starts the clock. It opens no connection yet.
  static Result<std::unique_ptr<Client>> open(const Target& target, const ServerFacts& facts);

  virtual ~Client() = default;  // drops what is open, without callbacks

  virtual double now() const = 0;

  // Never early, and typically under 0.1 ms late. A moment in the past is due at once.
  virtual Timer at(double moment, std::function<void()> action) = 0;
  virtual void cancel(Timer timer) = 0;  // harmless if it has fired

  // Sends now. `record` has what the caller knows: phase, conversation, turn, tag, excerpt, planned, prompt and the
  // planned tokens. `done` gets it back, exactly once, with the rest filled in. Token counts that the server did not
  // give are estimated, and marked so; that includes cancelled and interrupted calls.
  virtual void start(const Call& call, run::Record record, std::function<void(Reply)> done) = 0;

  // Hangs up on every open call; each then ends as `interrupted`, with what it had got.
  virtual void interrupt() = 0;

  // Reads /metrics once. Nothing if that fails, or takes over five seconds.
  virtual void scrape(std::function<void(std::optional<run::MetricsSample>)> done) = 0;

  // Returns when no timer, call or scrape is left, or after stop(). It can be called again. Signals do not end it: poll
  // a flag from a timer.
  virtual void run() = 0;
  virtual void stop() = 0;

  // The longest time that the loop, inside run(), was kept from its sockets and timers.
  virtual double longest_stall_ms() const = 0;
};

}  // namespace miser::measure
