#include "serving/wire/openai/request.h"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "core/api/request.h"
#include "core/base/words.h"
#include "serving/wire/field.h"
#include "serving/wire/llama_server/completion.h"
#include "serving/wire/openai/chat.h"
#include "serving/wire/openai/output_rules.h"
#include "serving/wire/openai/relayed_request.h"
#include "serving/wire/policy_fields.h"
#include "serving/wire/translation/translation.h"

namespace miser::wire {
namespace {

constexpr size_t kMaxBadWordBytes = 256;
constexpr size_t kMaxAllBadWordBytes = size_t{64} << 10;

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr int64_t kWidest = std::numeric_limits<int64_t>::max();

// llama-server also takes pairs of an id and a bias, and false for a token that must never come.
std::vector<api::TokenBias> read_logit_bias(Field field, std::vector<api::TokenId>& banned) {
  std::vector<api::TokenBias> biases;
  const auto add = [&](api::TokenId token, const Field& value) {
    if (value.value() == false) return banned.push_back(token);
    if (const auto bias = value.number(-100, 100)) biases.push_back({token, *bias});
  };
  if (field.value().is_array()) {
    for (Field& entry : field.items(kMaxLogitBiases)) {
      if (entry.value().size() != 2) entry.expected("a token id and its bias");
      if (const std::vector<Field> pair = entry.items(2); pair.size() == 2)
        add(pair[0].integer(0, kMaxInt).value_or(0), pair[1]);
    }
    return biases;
  }
  for (const auto& [key, value] : field.members(kMaxLogitBiases)) {
    const api::TokenId token = base::parse_number<api::TokenId>(key).value_or(-1);
    if (token < 0 || std::to_string(token) != key) {
      field.reject(fmt::format("must have token ids as keys, not {}", base::excerpt(key)));
    }
    add(token, value);
  }
  return biases;
}

api::SamplingOptions read_sampling(Field& body) {
  api::SamplingOptions sampling;
  sampling.temperature = body.take("temperature").number(0, 2);
  if (const auto top_k = body.take("top_k").integer(-1, kMaxInt)) sampling.top_k = std::max(*top_k, 0);
  sampling.top_p = body.take("top_p").number(0, 1);
  sampling.min_p = body.take("min_p").number(0, 1);
  for (const char* key : {"repeat_penalty", "repetition_penalty"}) {
    if (const auto penalty = body.take(key).number(0.01, 100)) sampling.repetition_penalty = penalty;
  }
  if (const auto window = body.take("repeat_last_n").integer(-1, kMaxInt); window >= 0)
    sampling.penalty_window = window;
  sampling.presence_penalty = body.take("presence_penalty").number(-2, 2);
  sampling.frequency_penalty = body.take("frequency_penalty").number(-2, 2);
  // To llama-server and vLLM, -1 means a random one.
  if (const auto seed = body.take("seed").wide_integer(-kWidest - 1, kWidest); seed != -1) sampling.seed = seed;
  return sampling;
}

// Of several spellings the last wins. -1 is no limit, and so is llama-server's -2, "until the context is full".
bool read_max_tokens(Field& body, api::Request& request) {
  bool stated = false;
  for (const char* key : {"n_predict", "max_tokens", "max_completion_tokens"}) {
    const Field field = body.take(key);
    if (!field) continue;
    stated = true;
    request.max_tokens.reset();
    if (field.value() == -1 || field.value() == -2) continue;
    if (const auto limit = field.wide_integer(0, kWidest))
      request.max_tokens = static_cast<int>(std::min<int64_t>(*limit, kMaxInt));
  }
  return stated;
}

// Empty strings are what a blank setting sends, so they are passed over.
std::vector<std::string> read_strings(Field field, size_t most, size_t longest, size_t most_bytes) {
  if (field && !field.value().is_string() && !field.value().is_array())
    field.expected("a string or an array of strings");
  std::vector<std::string> strings;
  size_t bytes = 0;
  for (Field& item : field.value().is_string() ? std::vector{field} : field.items(most)) {
    std::string text = item.text().value_or("");
    if (text.size() > longest) item.reject(fmt::format("must be at most {} bytes long, not {}", longest, text.size()));
    bytes += text.size();
    if (!text.empty()) strings.push_back(std::move(text));
  }
  if (bytes > most_bytes) field.reject(fmt::format("may hold at most {} bytes, not {}", most_bytes, bytes));
  return strings;
}

void read_token_rules(Field& body, api::Request& request) {
  api::TokenRules& rules = request.token_rules;
  const Field least = body.take("min_tokens");
  rules.min_tokens = least.integer(0, kMaxInt).value_or(0);
  if (rules.min_tokens > request.max_tokens.value_or(kMaxInt))
    least.reject(fmt::format("is {}, which is more than max_tokens", rules.min_tokens));
  const Field stops = body.take("stop_token_ids");
  rules.stop_tokens = token_ids(stops);
  if (rules.stop_tokens.size() > kMaxStops) stops.reject(fmt::format("may hold at most {} entries", kMaxStops));
  rules.bad_words = read_strings(body.take("bad_words"), kMaxAllBadWordBytes, kMaxBadWordBytes, kMaxAllBadWordBytes);
  rules.allowed = token_ids(body.take("allowed_token_ids"));
  rules.keep_stop = body.take("include_stop_str_in_output").boolean().value_or(false);
}

// Takes the fields that choose a reply's tokens and end it, in OpenAI's, vLLM's and llama-server's spellings.
// False if no field says how long the reply may be, not even "no limit".
bool read_sampling_fields(Field& body, api::Request& request) {
  request.sampling = read_sampling(body);
  request.sampling.logit_bias = read_logit_bias(body.take("logit_bias"), request.token_rules.banned);
  const bool has_length = read_max_tokens(body, request);
  request.stop = read_stops(body.take("stop"));
  request.ignore_eos = body.take("ignore_eos").boolean().value_or(false);
  read_token_rules(body, request);
  return has_length;
}

constexpr int kLegacyMaxTokens = 16;
constexpr size_t kMaxModalities = 16;

void read_streaming(Field& body, ReplyForm& form) {
  form.stream = body.take("stream").boolean().value_or(false);
  Field options = body.take("stream_options");
  form.include_usage = options.take("include_usage").boolean().value_or(false);
  if (const Field padding = options.take("include_obfuscation"); padding.boolean() == true)
    padding.warn("is not applied: chunks are not padded");
  options.warn_of_rest();
}

void read_speculation(Field& body, api::Request& request, ReplyForm& form) {
  request.speculate = body.take("speculate").boolean().value_or(true);
  if (Field prediction = body.take("prediction")) {
    prediction.require("type").one_of({"content"});
    request.prediction = read_content(prediction.require("content")).value_or("");
    form.predicted = true;
  }
}

// These cannot change a reply: they are labels, or advice on where to route a prompt and how long to keep it.
Json read_labels(Field& body) {
  Json labels = Json::object();
  const auto take = [&](const char* key, bool is_object) {
    Field label = body.take(key);
    if (label && (is_object ? !label.value().is_object() : !label.value().is_string()))
      label.expected(is_object ? "an object" : "a string");
    if (!label) return;
    base::reserve_members(labels, 1);
    labels[key] = label.release();
  };
  for (const char* key : {"user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}) take(key, false);
  for (const char* key : {"prompt_cache_options", "metadata"}) take(key, true);
  return labels;
}

// The first two fields only get a warning. Ignoring the others would mislead the client, so they are errors.
void read_unsupported(Field& body) {
  if (const Field level = body.take("verbosity"); level.value() != "medium")
    level.warn("is not applied: the model has no such setting");
  if (const Field store = body.take("store"); store.boolean() == true)
    store.warn("is not applied: only /v1/responses stores its replies");
  for (const Field& modality : body.take("modalities").items(kMaxModalities)) {
    if (modality.value() != "text") modality.unsupported("output other than text");
  }
  body.take("audio").unsupported("audio");
  body.take("web_search_options").unsupported("web search");
  body.take("moderation").unsupported("moderation");
}

std::optional<int> read_chat_logprobs(Field& body) {
  const Field top = body.take("top_logprobs");
  const int count = top.integer(0, api::kMaxTopLogprobs).value_or(0);
  if (body.take("logprobs").boolean().value_or(count > 0)) return count;
  if (count > 0) top.reject(fmt::format("is {}, which needs logprobs to be true", count));
  return std::nullopt;
}

std::optional<api::Infill> read_infill(Field& body) {
  api::Infill infill = {body.take("suffix").text().value_or("")};
  Field files = body.take("input_extra");
  if (files) infill.files.emplace();
  for (Field& file : files.items(kMaxMessages))
    infill.files->push_back({file.take("filename").text().value_or("tmp"), file.require("text").text().value_or("")});
  return infill.suffix.empty() && !infill.files ? std::nullopt : std::optional(std::move(infill));
}

void read_legacy_options(Field& body, api::Request& request, ReplyForm& form) {
  request.top_logprobs = body.take("logprobs").integer(0, api::kMaxTopLogprobs);
  const Field echo = body.take("echo");
  form.echo = echo.boolean().value_or(false);
  if (form.echo) request.prompt_logprobs = std::max(request.prompt_logprobs, request.top_logprobs);
  request.token_rules.add_special = body.take("add_special_tokens").boolean().value_or(true);
  request.infill = read_infill(body);
  if (form.echo && request.infill) echo.unsupported("echo together with a suffix");
  if (const Field best_of = body.take("best_of"); best_of.integer(0, kMaxInt) > request.choices)
    best_of.warn("is not applied: only n choices are sampled");
}

Status check_prompt_scores(const std::vector<api::Prompt>& prompts, const api::Request& request) {
  if (!request.prompt_logprobs) return {};
  int64_t scores = 0;
  for (const api::Prompt& prompt : prompts)
    scores += int64_t{api::estimated_tokens(prompt)} * request.choices * (*request.prompt_logprobs + 1);
  if (scores <= kMaxPromptScores) return {};
  return invalid_field("prompt", "would get about {} log-probabilities, more than the limit of {}", scores,
                       kMaxPromptScores);
}

api::Prompt read_one_prompt(Field& prompt) {
  if (prompt.value().is_string()) return prompt.text().value_or("");
  if (!prompt.value().is_array() || prompt.value().empty()) prompt.expected("a string or an array of token ids");
  return token_ids(prompt);
}

std::vector<api::Prompt> read_prompts(Field field, int choices) {
  const Json& value = field.value();
  std::vector<api::Prompt> prompts;
  if (!value.is_array() || value.empty() || value.front().is_number()) {
    prompts.push_back(read_one_prompt(field));
    return prompts;
  }
  if (value.size() * choices > kMaxAllChoices) {
    field.reject(fmt::format("holds {} prompts, which with n = {} is more than the limit of {} choices", value.size(),
                             choices, kMaxAllChoices));
  }
  for (Field& prompt : field.items(kMaxAllChoices)) prompts.push_back(read_one_prompt(prompt));
  return prompts;
}

Result<std::vector<api::Request>> one_for_each(std::vector<api::Prompt> prompts, api::Request common) {
  const auto copied = [&] {
    return api::request_bytes(common, kMaxCopiedBytes) + common.token_rules.allowed.size() * sizeof(api::TokenId);
  };
  if (prompts.size() > 1 && copied() * prompts.size() > kMaxCopiedBytes) {
    return invalid_field("prompt", "holds {} prompts, whose copies of the other fields would pass {} bytes",
                         prompts.size(), kMaxCopiedBytes);
  }
  if (prompts.size() > 1) {
    constexpr size_t kBytesPerRequest = 4096;
    size_t each = kBytesPerRequest + copied();
    for (const std::string& stop : common.stop) each += sizeof(std::string) + stop.size();
    MISER_TRY(base::JsonMeter::ask({.tree = each * prompts.size()}));
  }
  std::vector<api::Request> requests(prompts.size() - 1, common);
  requests.push_back(std::move(common));
  for (size_t i = 0; i < prompts.size(); ++i) requests[i].prompt = std::move(prompts[i]);
  return requests;
}

Result<GenerationCall> read_generation(Endpoint endpoint, Field& fields, const Status& problem, Warnings& warnings,
                                       base::TimePoint received, const IsRemote& is_remote) {
  GenerationCall call{
      .model = fields.take("model").text(), .envelope = {.received = received}, .form = {.endpoint = endpoint}};
  const bool relays = problem.ok() && is_remote && is_remote(call.model);
  Json sent = relays ? copy_to_relay(fields.value(), endpoint) : Json();
  api::Request common;
  const bool is_chat = endpoint == Endpoint::chat;
  if (!read_sampling_fields(fields, common) && !is_chat)
    common.max_tokens = std::max(kLegacyMaxTokens, common.token_rules.min_tokens);
  call.form.prompt_logprobs = common.prompt_logprobs = fields.take("prompt_logprobs").integer(0, api::kMaxTopLogprobs);
  call.form.choices = common.choices = fields.take("n").integer(1, kMaxChoices).value_or(1);
  read_streaming(fields, call.form);
  call.form.tier = read_urgency(fields, call.envelope);
  read_cache_scope(fields, call.envelope);
  read_speculation(fields, common, call.form);
  common.labels = read_labels(fields);
  // This is how the Responses API asks for a prefill alone.
  if (!relays && common.labels.value(Json::json_pointer("/prompt_cache_options/prewarm"), Json()) == true)
    common.max_tokens = 0;
  read_text_rules(fields, common.output);
  read_unsupported(fields);

  std::vector<api::Prompt> prompts;
  if (is_chat) {
    call.form.legacy_functions = !relays && base::member(fields.value(), "functions") != nullptr &&
                                 base::member(fields.value(), "tools") == nullptr;
    common.top_logprobs = read_chat_logprobs(fields);
    prompts.emplace_back(read_chat(fields, ChatUse::generate, common.output));
    common.context = read_context_options(fields);
  } else {
    read_legacy_options(fields, common, call.form);
    refuse_context_options(fields);
    // An upstream gets the prompt as it was read, so no earlier problem may hide one with it.
    Status unread;
    Field prompt(fields.take("prompt").release(), "prompt", unread);
    if (!prompt) prompt.reject("is required");
    prompts = read_prompts(std::move(prompt), common.choices);
    if (!unread.ok()) return (relays || problem.ok() ? unread : problem).error();
  }
  if (!relays) MISER_TRY(problem);
  call.form.logprobs = common.top_logprobs.has_value();
  call.form.top_logprobs = common.top_logprobs.value_or(0);
  MISER_TRY(check_prompt_scores(prompts, common));
  common.unknown = fields.warn_of_rest();
  MISER_ASSIGN(call.requests, one_for_each(std::move(prompts), std::move(common)));
  if (relays) MISER_TRY(keep_as_sent(std::move(sent), problem, call));
  // An upstream gets the fields as they were sent, so nothing is left out.
  if (!relays) call.form.warnings = std::move(warnings);
  return call;
}

}  // namespace

std::vector<std::string> read_stops(Field field) {
  return read_strings(std::move(field), kMaxStops, kMaxStopBytes, kMaxAllStopBytes);
}

std::string_view tier_name(api::Tier tier) {
  return tier == api::Tier::priority ? "priority" : tier == api::Tier::flex ? "flex" : "default";
}

std::optional<api::Tier> read_urgency(Field& body, api::Envelope& envelope) {
  const auto limit = [&](const char* key) -> std::optional<base::Duration> {
    const auto ms = body.take(key).number(1, kLongestWaitMs);
    if (!ms) return std::nullopt;
    return std::chrono::duration_cast<base::Duration>(std::chrono::duration<double, std::milli>(*ms));
  };
  std::optional<api::Tier> tier;
  if (const auto name = body.take("service_tier").one_of({"auto", "default", "priority", "flex", "scale", "fast"})) {
    tier = *name == "priority" || *name == "fast" ? api::Tier::priority
           : *name == "flex"                      ? api::Tier::flex
                                                  : api::Tier::standard;
  }
  envelope.tier = tier.value_or(api::Tier::standard);
  envelope.deadline = limit("deadline_ms");
  envelope.timeout = limit("timeout_ms");
  return tier;
}

std::string_view finish_name(api::FinishReason finish) {
  if (finish == api::FinishReason::filtered) return "content_filter";
  return finish == api::FinishReason::stop ? "stop" : finish == api::FinishReason::length ? "length" : "tool_calls";
}

Result<GenerationCall> parse_generation(Endpoint endpoint, std::string_view body, base::TimePoint received,
                                        const IsRemote& is_remote) {
  if (endpoint == Endpoint::responses || endpoint == Endpoint::messages)
    return parse_translated(endpoint, body, received, is_remote);
  Status problem;
  Warnings warnings;
  Field fields = read_body(body, problem, &warnings);
  if (endpoint == Endpoint::chat || endpoint == Endpoint::completions)
    return read_generation(endpoint, fields, problem, warnings, received, is_remote);

  NativeRequest native = from_native(fields, endpoint);
  MISER_TRY(problem);
  Field completion(std::move(native.completion), "", problem, &warnings);
  MISER_ASSIGN(GenerationCall call,
               read_generation(Endpoint::completions, completion, problem, warnings, received, is_remote));
  call.form.endpoint = endpoint;
  call.form.response_fields = std::move(native.response_fields);
  return call;
}

Result<GenerationCall> read_chat_call(Json chat, base::TimePoint received, bool remote) {
  Status problem;
  Warnings warnings;
  Field fields(std::move(chat), "", problem, &warnings);
  return read_generation(Endpoint::chat, fields, problem, warnings, received, [remote](const auto&) { return remote; });
}

}  // namespace miser::wire
