#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/run/accuracy.h"
#include "core/run/run.h"
#include "core/run/slo.h"
#include "loop/measure/plan.h"
#include "loop/tune/config.h"
#include "loop/tune/deployment.h"

namespace miser::tune {

// A range of the workload, and the load at which it is sent.
struct Slice {
  int64_t skip = 0;  // conversations
  int64_t requests = 0;
  double pace = 1;  // multiplies the rate or the clients; 0 sends one request at a time

  measure::Load applied_to(measure::Load load) const;

  bool operator==(const Slice&) const = default;
};

// What tuning saw behind the endpoint during a run, and the run's file does not hold.
struct Activity {
  std::optional<int64_t> reused;  // replies that the response cache gave
  std::optional<int64_t> hedges;
  // Of an application.
  bool guessed = false;  // some model call had no trace id, and several requests could have made it
  double held_ms = 0;    // the median time for which the model was answering before the user got a chunk
};

// A run on a real server.
struct Trial {
  std::string name;  // of its run file
  Config config;
  Slice slice;
  std::shared_ptr<const run::Run> run;
  std::shared_ptr<const Steps> steps;
  Activity activity;
};

// A config's replies against the untuned ones, from 0 to 1.
struct Quality {
  enum class Kind {
    accuracy,
    agreement,
    wording,  // the share of the untuned words that come before the first difference, where no reply can be forced
  };

  Kind kind = Kind::accuracy;
  double before = 1;
  double after = 1;
  int count = 0;                          // of tasks, tokens or words
  std::optional<run::Interval> interval;  // of the change in accuracy
  std::optional<double> low_accuracy;     // the untuned one, where it was too low to lose anything

  double loss() const { return before - after; }
};

// Runs, simulates and scores configs for the search. An error of the kind `usage` means that the server rejects the
// config.
class Testbed {
 public:
  virtual ~Testbed() = default;

  // `label` goes into the name of the run's file.
  virtual Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) = 0;
  virtual bool simulates() const { return true; }
  // Takes the step times and the replies from the real run `basis`.
  virtual Result<run::Run> simulate(const Config& config, const Slice& slice, const Trial& basis) = 0;
  virtual Result<Quality> quality(const Config& untuned, const Config& config, const Slice& slice) = 0;

  // How many of the slice's requests have a prompt that a run on earlier requests also had.
  virtual int64_t seen_before(const Slice& /*slice*/) const { return 0; }

  virtual double elapsed_ms() const = 0;
};

// How close a run comes to a target.
struct SloScore {
  run::Verdict verdict;
  bool within = false;  // of every limit, even if the requests are too few for a verdict
  int refused = 0;
  double goodput = 0;  // requests a second that were answered within every limit

  // Roughly the logarithm of how many times too slow the run is; 0 if it meets the target.
  double distance = 0;
  // The distance less a small bonus for headroom, which ranks runs that all meet the target.
  double rank = 0;

  // What steers the search. A refusal misses the target, however many errors that allows.
  bool met() const { return within && refused == 0; }
  // What the user is told: empty if the requests are too few.
  std::optional<bool> judged() const { return refused > 0 ? false : verdict.met; }
  // Whether it misses by more than the choice of its requests could explain.
  bool clearly_missed() const;

  // In milliseconds, or a share for "errors". `limit` is a name such as "ttft.p95".
  std::optional<double> figure(std::string_view limit) const;
};

SloScore score_of(const run::Run& run, const run::Slo& slo);

}  // namespace miser::tune
