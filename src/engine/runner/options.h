#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "core/api/step.h"
#include "core/base/hash.h"
#include "core/base/result.h"
#include "core/base/time.h"
#include "engine/schedule/calibration.h"
#include "engine/schedule/device/step_thread.h"
#include "engine/schedule/kv/page_files.h"
#include "engine/schedule/options.h"

namespace miser::runner {

struct Options {
  std::string name;
  std::string numerics;        // describes the model's files and all else that decides the logits and the prompt
  std::string program;         // a hash of this very build, if there are cache files
  api::Sampling defaults;      // the model's own, for what a request leaves out
  schedule::Options schedule;  // the tokenizer's stop tokens are added to these
  schedule::WarmUp warm_up = schedule::WarmUp::calibrate;
  std::optional<base::Duration> timeout;  // of every reply; a request may ask for less
  bool cache = true;
  bool prefill_next_turn = true;
  std::shared_ptr<schedule::PageFiles> cache_files;  // null keeps the prefix cache in memory only
  bool speculate = true;
  bool truncate_inputs = false;              // of a model that pools, where a request does not say
  bool generic_tools = false;                // even where the template has a form of its own
  std::shared_ptr<schedule::Device> device;  // that other models use too; null for a model that is alone
  bool parse_control_tokens = false;         // typed in a message, as transformers does
  base::Duration stall_after = schedule::StepThread::kStallAfter;

  // It covers each member that changes a reply. The defaults and the stop tokens come from the model's files.
  std::string fingerprint() const {
    return "fp_" + base::stable_hash(
                       fmt::format("{} {} {} {}", numerics, truncate_inputs, generic_tools, parse_control_tokens));
  }
};

}  // namespace miser::runner
