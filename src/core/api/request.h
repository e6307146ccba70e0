#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/api/envelope.h"
#include "core/api/event.h"
#include "core/api/token.h"
#include "core/base/json.h"

namespace miser::api {

// For an upstream, a message that is more than a role and a text has its original under this key.
inline constexpr std::string_view kMessageAsSent = "miser:sent";

// A conversation, checked and in one form whatever dialect it arrived in.
struct Chat {
  // Objects with a "role". "content" is a string, or null on an assistant's turn. The "arguments" of a past tool call
  // are a parsed value, not a string of JSON.
  Json messages = Json::array();
  Json tools;                              // an array, or null
  bool may_call_tools = true;              // false for tool_choice "none"
  Json template_options = Json::object();  // further variables for the template
  bool add_generation_prompt = true;
  Json documents = Json::array();      // objects with a "text", which is a string
  std::string reasoning_effort;        // OpenAI's word, or empty
  std::optional<std::string> prefill;  // the start of the reply, which the model goes on from

  // A prompt that describes the tools must not ask for an answer that OutputRules forbid. Both are set only with tools.
  bool holds_answer = false;
  Json answer_schema;  // or null, if something other than a schema holds it
};

using Prompt = std::variant<Chat, std::string, std::vector<TokenId>>;

// Fill-in-the-middle. The prompt is then the text before the gap.
struct Infill {
  struct File {
    std::string name;
    std::string text;
  };

  std::string suffix;                      // the text after the gap
  std::optional<std::vector<File>> files;  // others of the same repository, if the prompt is to show one
};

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
  std::optional<int> penalty_window;  // tokens
};

// A prompt_budget that stands for the model's own, or else for as much as its context has room for.
inline constexpr int kBudgetToFit = -1;

// What may be left out of a chat. Whatever a request leaves unset, the model's settings decide.
struct ContextOptions {
  std::optional<int> prompt_budget;  // tokens; 0 is off
  std::optional<bool> summarize_history;
  std::optional<int> keep_documents;              // 0 keeps all
  std::optional<std::string> document_delimiter;  // empty is none
  std::optional<bool> drop_repeats;
};

// The form that a reply is held to.
struct OutputRules {
  // At most one of these four, for its text.
  std::optional<Json> schema;
  std::vector<std::string> choices;
  std::optional<std::string> pattern;
  std::optional<std::string> grammar;  // in GBNF
  std::string field;                   // where the request has it, for errors
  bool strict = true;                  // false: what cannot be enforced of the schema gets a warning, not a refusal

  bool must_call = false;
  std::vector<std::string> callable;  // the tools' names; empty for all
  bool parallel_calls = true;
  std::vector<std::string> tool_fields;  // where the request has each tool's schema; empty for a chat's own places

  std::optional<int> reasoning_budget;  // tokens

  std::string tool_field(size_t index) const {
    return index < tool_fields.size() ? tool_fields[index] : "tools[" + std::to_string(index) + "].function.parameters";
  }
  bool holds_text() const { return schema || pattern || grammar || !choices.empty(); }
};

// vLLM's options for the tokens of a prompt and its reply.
struct TokenRules {
  int min_tokens = 0;  // before any stop token or stop string counts
  std::vector<TokenId> stop_tokens;
  std::vector<std::string> bad_words;
  std::vector<TokenId> allowed;  // empty for all
  std::vector<TokenId> banned;
  bool keep_stop = false;   // the text ends with its stop string
  bool add_special = true;  // a text prompt gets the model's BOS

  bool operator==(const TokenRules&) const = default;
};

// The task of generating text.
struct Request {
  Prompt prompt;
  SamplingOptions sampling;
  int choices = 1;
  std::optional<int> max_tokens;  // 0 only prefills the prompt; without it, until the context is full
  std::vector<std::string> stop;  // none is empty
  bool ignore_eos = false;
  std::optional<int> top_logprobs;  // set, even to 0, to get each token's log-probability
  Json unknown = Json::object();    // fields that miser does not know; for an upstream, all that are to go out as sent
  Json labels = Json::object();     // "user", "metadata" and the like, which no model reads
  ContextOptions context;

  bool speculate = true;
  std::string prediction;  // text that the reply is likely to repeat
  OutputRules output;
  TokenRules token_rules;
  std::optional<int> prompt_logprobs;  // like top_logprobs, for the prompt's tokens
  std::optional<Infill> infill;

  // For a gateway.
  bool whole = false;           // the client sees nothing before the end
  std::optional<Error> beyond;  // why no local model can answer it
  // If set, a gateway calls it with each delta that it buffers for a `whole` reply. False ends the buffering.
  std::function<bool(const Delta&)> may_hold;
  std::string verbatim;  // a route that gets `unknown` as its body; the reply's body is the one choice's text

  // Whether all that it does is to fill the prefix cache.
  bool only_prefills() const { return max_tokens == 0 && !prompt_logprobs; }

  // Whether `verbatim` is a route that embeds, ranks or classifies.
  bool relays_encoding() const {
    return verbatim == "/v1/embeddings" || verbatim == "/v1/rerank" || verbatim == "/v1/classify";
  }
};

// For those who keep a request until it is submitted, or submit it again.
struct Submission {
  Envelope envelope;
  Request request;
};

// For a model whose tokenizer is elsewhere.
inline constexpr int kBytesPerToken = 4;
inline int estimated_tokens(int64_t bytes) { return static_cast<int>((bytes + kBytesPerToken - 1) / kBytesPerToken); }
int estimated_tokens(const Chat& chat);
int estimated_tokens(const Prompt& prompt);

// Roughly how much there is to read in a request. Stops counting at `enough`, so it is quick on any input.
size_t request_bytes(const Request& request, size_t enough);

}  // namespace miser::api
