#pragma once

#include <span>

namespace miser::isolate {

// One request's wait for its first chunk, less what is already accounted for.
struct Observation {
  double prompt = 0;  // tokens read
  double output = 0;  // tokens written before that chunk could be sent
  double ms = 0;
  bool clean = false;  // it met a warm server and nobody in its way; otherwise its own time is at most `ms`
};

// What a request takes when it does not wait: a plane over its tokens, with no negative term.
struct OwnTime {
  double fixed = 0;
  double per_prompt_token = 0;
  double per_output_token = 0;
  bool prompts_vary = false;  // if not, the cost of their tokens is in `fixed`
  bool outputs_vary = false;  // likewise
  double typical = 1;         // the ratio of a clean request's time to the plane
  double high = 1;            // the same, for a slow one
  double loss = 0;            // of the fit, to compare it with another of the same times

  double at(const Observation& request) const {
    return fixed + per_prompt_token * request.prompt + per_output_token * request.output;
  }
  // The part of its time that the request would also have taken alone.
  double own_part(const Observation& request) const {
    return request.ms <= high * at(request) ? request.ms : typical * at(request);
  }
};

// Runs through the middle of the clean observations and below the others.
OwnTime fit_own_time(std::span<const Observation> observations);

}  // namespace miser::isolate
