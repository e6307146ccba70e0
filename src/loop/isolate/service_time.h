#pragma once

#include <span>

#include "core/run/statistics.h"

// Fits what a request takes without waiting, and tests whether the time beyond that follows the load.
namespace miser::isolate {

// One request's wait for its first chunk, less what is already accounted for.
struct Observation {
  double prompt = 0;  // tokens to prefill
  double output = 0;  // tokens decoded before that chunk could be sent
  double ms = 0;
  int open = 0;               // other requests at the server when it was sent
  int waiting = 0;            // those of them that still lacked their first token
  bool unobstructed = false;  // no request was ahead of it, and a slot was free
  bool rested = false;        // the server had been idle for long enough to go cold
};

// A request's service time, which is its time without queueing. It is linear in the prompt's and the output's tokens,
// with no negative term.
struct ServiceTime {
  double fixed = 0;
  double per_prompt_token = 0;
  double per_output_token = 0;
  bool prompts_vary = false;  // if not, the cost of their tokens is in `fixed`
  bool outputs_vary = false;  // likewise
  double typical = 1;         // the ratio of an unhindered request's time to the plane
  double high = 1;            // the same, for a slow one
  double loss = 0;            // of the fit, to compare it with another of the same times

  // How clearly the time grows with the load among requests of like size, in standard errors.
  double load_effect = 0;
  // The share of requests that were so fast for their prompts that a cache must have served them. The plane is that of
  // the others.
  double cache_hits = 0;
  // The times scatter so widely, on both sides of the plane, that `fixed` is only the middle of a random delay.
  bool unsteady = false;

  // Chance alone reaches the first in one run of a hundred, and the second in one of a thousand.
  static constexpr double kQueueEffect = run::Trend::kBeyondChance;
  static constexpr double kCertainEffect = 3.3;
  bool queues() const { return load_effect >= kQueueEffect; }

  double at(const Observation& request) const {
    return fixed + per_prompt_token * request.prompt + per_output_token * request.output;
  }
  // The part of its time that the request would also have taken alone, on an ordinary day.
  double own_part(const Observation& request) const {
    return request.ms <= high * at(request) ? request.ms : typical * at(request);
  }
};

// If the time grows with the load, the plane runs through the middle of the unobstructed requests and below the others.
// If not, nothing queues, and it runs through the middle of all.
ServiceTime fit_service_time(std::span<const Observation> observations);

// Otsu's threshold: the number of values below the split that leaves most of the variance between the two groups. It is
// 0 if there is no split with that many above it.
size_t split_in_two(std::span<const double> ascending, size_t fewest_above);

}  // namespace miser::isolate
