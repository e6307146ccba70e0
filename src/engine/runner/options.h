#pragma once

#include <chrono>
#include <string>

#include "core/api/step.h"
#include "core/base/time.h"
#include "engine/schedule/scheduler.h"

namespace miser::runner {

struct Options {
  std::string name;
  std::string numerics;               // describes all that decides the logits; the fingerprint is its hash
  api::Sampling defaults;             // the model's own, for what a request leaves out
  schedule::Options schedule;         // the tokenizer's stop tokens are added to these
  int max_queue = 1024;               // open sequences beyond those that may run at once
  bool parse_control_tokens = false;  // typed in a message, as transformers does
  base::Duration stall_after = std::chrono::seconds(60);  // or ten times the slowest step so far, if that is longer
};

}  // namespace miser::runner
