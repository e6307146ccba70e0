#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/api/request.h"
#include "core/api/service.h"
#include "core/run/slo.h"
#include "loop/isolate/diagnosis.h"
#include "loop/isolate/levers.h"
#include "loop/measure/client/target.h"
#include "loop/measure/workload/workload.h"
#include "loop/tune/config.h"

namespace miser::tune {

// How large and how slow the untuned model's requests were.
struct Extents {
  int longest_prompt = 0;
  int longest_reply = 0;
  double median_first_ms = 0;
  double slow_first_ms = 0;  // the 97th percentile
};

// A prompt that overflowed counts as `context` tokens.
Extents extents_of(const std::vector<run::Record>& requests, int context);

// The properties of a workload, and of the given models, that decide which levers apply.
struct Traits {
  struct Model {
    std::string operand;  // under the first model's name
    double time = 1;      // of a decode step, relative to the first model's
    bool may_draft = false;
  };

  int documents = 0;      // the most that one request has in one place
  std::string delimiter;  // between them, if the config lacks one and they have no tags
  bool history = false;
  bool priorities = false;
  bool repeats = false;           // of whole requests whose replies the response cache stores
  bool unstored_repeats = false;  // of those whose replies it does not
  std::string openings;           // instructions that many requests begin with, as the text of a file for `warm`
  std::string warm_file;          // the path of that file
  int context = 0;
  std::vector<std::string> small_upstreams;  // of a gateway's pool "small"
  std::vector<Model> models;                 // the slowest first
  // Set if the load goes to an application: of its model calls, which the members down to `openings` then describe.
  std::optional<Extents> application;
};

// Inspects the first requests, and sets the members down to `openings`.
Result<Traits> traits_of(const measure::Workload& workload, const measure::Target& target, int64_t requests,
                         const Config& config, const api::ModelCard& model = {});

// The same of requests that an application made.
Traits traits_of(std::vector<api::Submission> requests, const Config& config, const api::ModelCard& model);

using isolate::Tradeoff;
using Ladder = std::vector<Change>;  // one lever's settings, from mild to strong

// What could be changed about a config, and against which cause.
class Levers {
 public:
  // `untuned` says how long prompts and replies are, unless it is an application's run.
  Levers(SettingSpace space, Traits traits, run::Slo slo, const run::Run& untuned);

  // The least harmful first. No ladder is empty, and no rung leaves the config as it is.
  // Without a cause, those against any.
  std::vector<Ladder> against(std::optional<isolate::Cause> cause, Tradeoff tradeoff, const Config& config) const;

  // A lever that the workload seems to call for, and why it cannot act.
  struct PassedOver {
    std::string lever;
    std::string reason;  // sentences
  };
  std::vector<PassedOver> passed_over(const Config& config) const;

  // What the ladders are made from.
  struct Facts : Extents {
    SettingSpace space;
    Traits traits;
    run::Slo slo;
  };

 private:
  Facts facts_;
};

}  // namespace miser::tune
