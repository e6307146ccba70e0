#pragma once

#include <memory>

#include "core/run/accuracy.h"
#include "core/run/run.h"
#include "loop/measure/plan.h"
#include "loop/tune/config.h"
#include "loop/tune/tap.h"

namespace miser::tune {

// A stretch of the workload, and how hard it is driven.
struct Slice {
  int64_t skip = 0;  // conversations
  int64_t requests = 0;
  double pace = 1;  // multiplies the rate or the clients; 0 sends one request at a time

  measure::Load applied_to(measure::Load load) const;

  bool operator==(const Slice&) const = default;
};

// A run on a real server.
struct Trial {
  std::string name;  // its file's
  Config config;
  Slice slice;
  std::shared_ptr<const run::Run> run;
  std::shared_ptr<const Steps> steps;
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

// Where the search tries things. Errors of the kind `usage` mean that the server does not take the config.
class Bench {
 public:
  virtual ~Bench() = default;

  // `label` goes into the name of the run's file.
  virtual Result<Trial> measure(const Config& config, const Slice& slice, std::string_view label) = 0;
  virtual bool simulates() const { return true; }
  // On a machine as fast as it was in `basis`, and with replies like those.
  virtual Result<run::Run> simulate(const Config& config, const Slice& slice, const Trial& basis) = 0;
  virtual Result<Quality> quality(const Config& untuned, const Config& config, const Slice& slice) = 0;

  virtual double elapsed_ms() const = 0;
};

}  // namespace miser::tune
