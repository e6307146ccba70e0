#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "core/api/step.h"
#include "core/base/result.h"
#include "core/base/time.h"
#include "engine/runner/cores.h"
#include "engine/schedule/calibration.h"
#include "engine/schedule/options.h"

namespace miser::runner {

struct Options {
  std::string name;
  std::string numerics;        // describes all that decides the logits; the fingerprint is its hash
  api::Sampling defaults;      // the model's own, for what a request leaves out
  schedule::Options schedule;  // the tokenizer's stop tokens are added to these
  schedule::WarmUp warm_up = schedule::WarmUp::calibrate;
  std::optional<base::Duration> timeout;  // of every reply; a request may ask for less
  bool cache = true;
  bool speculate = true;
  bool truncate_inputs = false;       // of an encoder, where a request does not say
  bool generic_tools = false;         // even where the template has a form of its own
  std::shared_ptr<Cores> cores;       // that other models use too; null for a model that has them to itself
  bool parse_control_tokens = false;  // typed in a message, as transformers does
  base::Duration stall_after = std::chrono::seconds(60);  // or ten times the slowest step so far, if that is longer

  std::string fingerprint() const { return fmt::format("fp_{:016x}", std::hash<std::string>()(numerics)); }
};

}  // namespace miser::runner
