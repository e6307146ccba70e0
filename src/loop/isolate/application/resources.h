#pragma once

#include <optional>
#include <span>
#include <vector>

#include "loop/isolate/application/requests.h"
#include "loop/isolate/application/token_fit.h"

// Divides each node's own time among the parts, by comparing it with the other uses of the same model or stage.
namespace miser::isolate::application {

// One use of a resource. Times are ms since the first trace began.
struct Visit {
  size_t node = 0;
  double start = 0;
  double end = 0;
  int open = 0;     // how many others were open at its start
  double idle = 0;  // how long none had been; infinite for the first

  // Up to the first token, or all of it if that time is not known; and the rest.
  Observation head;
  Observation tail;
  double prompt = 0;        // its tokens, cached or not
  double cached = 0;        // as reported, or else as the prompt's start suggests
  double shared_start = 0;  // the tokens at its start that an earlier prompt began with too
  double repeatable = 0;    // the tokens that the last call of its stage had too, wherever they stand
};

// A model, or a stage of the application: what requests share and may have to wait for.
struct Resource {
  bool is_model = false;
  std::vector<Visit> visits;  // in order of their start
  TokenFit fit;

  bool knows_prompts = false;  // their tokens or their text
  bool knows_outputs = false;
  bool infers_reasoning = false;  // from the length of the replies' text
  bool states_queue = false;
  std::optional<int> slots;      // if the waits end just as calls end, with this many open
  double ms_per_open = 0;        // if calls take longer the more are open
  bool follows_arrivals = true;  // and also the more have just arrived, which a slow spell would not explain
  size_t alone = 0;              // visits that overlap no other
  size_t cold = 0;               // visits that found it cold
  run::Ms cold_after;            // the shortest idle time before one of them, but for the first visit
};

struct Costs {
  std::vector<Parts> parts;      // by node; they add up to its own time
  std::vector<int> resource_of;  // by node; -1 for one that takes too little time to matter, or was in vain
  std::vector<Resource> resources;
};

// Also settles each call's `reasoning_streamed`, and each request's `hides_reasoning`.
Costs divide_time(Requests& requests);

}  // namespace miser::isolate::application
