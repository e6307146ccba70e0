#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "core/api/step.h"
#include "core/base/time.h"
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
  bool parse_control_tokens = false;                      // typed in a message, as transformers does
  base::Duration stall_after = std::chrono::seconds(60);  // or ten times the slowest step so far, if that is longer
};

}  // namespace miser::runner
