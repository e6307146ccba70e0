#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/api/tier.h"
#include "core/api/token.h"
#include "core/base/json.h"
#include "core/base/time.h"

namespace miser::api {

// A conversation, checked and in one form whatever dialect it arrived in.
struct Chat {
  // Objects with a "role". "content" is a string, or null on an assistant's turn. The "arguments" of a past tool call
  // are a parsed value, not a string of JSON.
  Json messages = Json::array();
  Json tools;                              // an array, or null
  bool may_call_tools = true;              // false for tool_choice "none"
  Json template_options = Json::object();  // further variables for the template
  bool add_generation_prompt = true;
};

using Prompt = std::variant<Chat, std::string, std::vector<TokenId>>;

// What the caller chose; the model's own defaults fill the rest.
struct SamplingOptions {
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 is off
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<int64_t> seed;
  std::vector<TokenBias> logit_bias;
};

struct Request {
  Prompt prompt;
  SamplingOptions sampling;
  int choices = 1;
  std::optional<int> max_tokens;  // at least 1; without it, until the context is full
  std::vector<std::string> stop;  // none is empty
  bool ignore_eos = false;
  std::optional<int> top_logprobs;  // set, even to 0, to get each token's log-probability
  base::TimePoint received;         // the start of the timeline
  Json unknown = Json::object();    // fields that miser does not know, for upstreams

  int tenant = 0;  // which API key it came with
  Tier tier = Tier::standard;
  std::optional<base::Duration> deadline;  // for the first token; a request that cannot meet it is refused
  std::optional<base::Duration> timeout;   // for the whole reply

  bool cache = true;       // may read and fill caches
  std::string cache_salt;  // shares them only with the tenant's requests of the same salt
  bool speculate = true;
  std::string prediction;  // text that the reply is likely to repeat
};

}  // namespace miser::api
