#include "engine/runner/input/input_processor.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <random>
#include <utility>

namespace miser::runner {
namespace {

constexpr float kAnyFloat = std::numeric_limits<float>::max();

// Tokenizing 30 MB takes seconds and a gigabyte. A prompt of more than both of these is refused without it.
constexpr size_t kAlwaysTokenizedBytes = size_t{1} << 20;
constexpr size_t kMostBytesPerPosition = 64;

Status check_range(std::string_view field, float value, float min, float max) {
  if (value >= min && value <= max) return {};
  return invalid_field(field, "cannot be {}", value);
}

// A dialect has narrower ranges of its own. These keep out what the sampler could not work with.
Status check_sampling(const api::Sampling& sampling) {
  MISER_TRY(check_range("temperature", sampling.temperature, 0, kAnyFloat));
  MISER_TRY(check_range("top_k", static_cast<float>(sampling.top_k), 0, kAnyFloat));
  MISER_TRY(check_range("top_p", sampling.top_p, 0, 1));
  MISER_TRY(check_range("min_p", sampling.min_p, 0, 1));
  MISER_TRY(
      check_range("repetition_penalty", sampling.repetition_penalty, std::numeric_limits<float>::min(), kAnyFloat));
  MISER_TRY(check_range("presence_penalty", sampling.presence_penalty, -kAnyFloat, kAnyFloat));
  MISER_TRY(check_range("frequency_penalty", sampling.frequency_penalty, -kAnyFloat, kAnyFloat));
  for (const api::TokenBias& entry : sampling.logit_bias) {
    MISER_TRY(check_range("logit_bias", entry.bias, -kAnyFloat, kAnyFloat));
  }
  return {};
}

Status check_reply_limits(const api::Request& request) {
  if (request.max_tokens && *request.max_tokens < 0) {
    return invalid_field("max_tokens", "must be at least 0, not {}", *request.max_tokens);
  }
  for (const auto& [field, top] : {std::pair("top_logprobs", request.top_logprobs.value_or(0)),
                                   std::pair("prompt_logprobs", request.prompt_logprobs.value_or(0))}) {
    if (top < 0 || top > api::kMaxTopLogprobs)
      return invalid_field(field, "must be from 0 to {}, not {}", api::kMaxTopLogprobs, top);
  }
  if (std::ranges::any_of(request.stop, &std::string::empty)) return invalid_field("stop", "has an empty string");
  return {};
}

uint64_t random_seed() {
  thread_local std::mt19937_64 generator(std::random_device{}());
  return generator();
}

Error in_field(Error error, std::string_view field) {
  if (error.field.empty()) error.field = field;
  return error;
}

}  // namespace

InputProcessor::InputProcessor(text::Tokenizer tokenizer, text::ChatTemplate chat_template, Options options,
                               Limits limits)
    : tokenizer_(std::move(tokenizer)),
      prompter_(std::move(chat_template), options.generic_tools),
      infill_(text::InfillFormat::of(tokenizer_)),
      options_(std::move(options)),
      limits_(limits),
      planner_(std::make_shared<ReplyPlanner>(tokenizer_, prompter_.dialect(), options_.schedule.stop_tokens)) {}

Result<PreparedRequest> InputProcessor::prepare(const api::Envelope& envelope, const api::Request& request) const {
  MISER_ASSIGN(schedule::Job job, generation_job(envelope, request));
  const std::string_view field = std::holds_alternative<api::Chat>(request.prompt) ? "messages" : "prompt";
  Result<Prompt> prompt = encode(request);
  if (!prompt.ok()) return in_field(prompt.error(), field);
  MISER_TRY(check_prompt(prompt->tokens, field));
  job.prompt = std::move(prompt->tokens);
  PreparedRequest prepared = {.jobs = std::vector(request.choices, job)};
  MISER_ASSIGN(prepared.reply, planner_->plan(request, prompt->text, envelope.tenant));
  std::ranges::move(prompt->warnings, std::back_inserter(prepared.reply.warnings));
  MISER_TRY(add_token_rules(request, prepared));
  MISER_CHECK(!prepared.reply.grammar || limits_.vocabulary <= tokenizer_.size());
  // The first choice keeps the seed, so it is the reply that the request would get with one choice.
  std::mt19937_64 seeds(job.sampling.seed);
  for (schedule::Job& other : std::span(prepared.jobs).subspan(1)) {
    other.sampling.seed = seeds();
    other.further_choice = true;
  }
  const auto* const chat = std::get_if<api::Chat>(&request.prompt);
  if (chat != nullptr && request.choices == 1 && options_.prefill_next_turn)
    prepared.next_turn = NextTurn::of(*chat, job, [this](const api::Chat& next) { return encode_chat(next); });
  if (options_.speculate && request.speculate && !job.prefill_only) {
    Result<std::vector<api::TokenId>> tokens = tokenizer_.encode(request.prediction);
    if (!tokens.ok()) return in_field(tokens.error(), "prediction");
    // No reply can get further into it than this, unless it skips more than it keeps.
    tokens->resize(std::min(tokens->size(), size_t{2} * limits_.context));
    for (const api::TokenId token : *tokens) MISER_TRY(check_token(token, "prediction"));
    prepared.speculation = schedule::Speculator::sources(job, *tokens, options_.cache && envelope.cache);
  }
  return prepared;
}

Status InputProcessor::add_token_rules(const api::Request& request, PreparedRequest& prepared) const {
  const api::TokenRules& rules = request.token_rules;
  for (const api::TokenId token : rules.stop_tokens) MISER_TRY(check_token(token, "stop_token_ids"));
  for (const api::TokenId token : rules.allowed) MISER_TRY(check_token(token, "allowed_token_ids"));
  for (const api::TokenId token : rules.banned) MISER_TRY(check_token(token, "logit_bias"));
  std::vector<api::TokenId> stops = rules.stop_tokens;
  if (request.infill && !request.ignore_eos) std::ranges::copy(infill_->stop_tokens(), std::back_inserter(stops));
  // A control token has no text that a stop string could match, so one that a stop string spells ends the reply itself.
  for (const std::string& stop : request.stop) {
    const Result<std::vector<api::TokenId>> spelt = tokenizer_.encode(stop);
    if (!spelt.ok()) return in_field(spelt.error(), "stop");
    std::ranges::copy_if(*spelt, std::back_inserter(stops), [&](api::TokenId token) {
      return tokenizer_.is_control(token) && stop.find(tokenizer_.bytes(token)) != std::string::npos &&
             std::ranges::count(prepared.reply.shown, token) == 0;
    });
  }
  prepared.stop_tokens = stops;
  if (!TokenFilter::is_needed(rules)) return {};
  std::ranges::copy(options_.schedule.stop_tokens, std::back_inserter(stops));
  prepared.filter = std::make_shared<TokenFilter>(rules, std::move(stops), tokenizer_, limits_.vocabulary);
  return {};
}

Result<schedule::Job> InputProcessor::generation_job(const api::Envelope& envelope, const api::Request& request) const {
  MISER_TRY(check_reply_limits(request));
  schedule::Job job = job_for(envelope, options_);
  // Choices share their prompt even with the cache off, in a scope that no other request has.
  static std::atomic<uint64_t> private_scopes = 0;
  if (job.scope.empty() && request.choices > 1) job.scope = fmt::format("#{}", private_scopes++);
  job.max_tokens = std::max(1, request.max_tokens.value_or(limits_.context));  // the Reply drops an unwanted one
  job.prefill_only = request.only_prefills();
  job.may_stop = !request.ignore_eos && request.token_rules.min_tokens < job.max_tokens;
  MISER_ASSIGN(job.sampling, sampling_for(request));
  return job;
}

Result<ChatPrompter::Prompt> InputProcessor::render(const api::Chat& chat) const {
  Result<ChatPrompter::Prompt> prompt = prompter_.render(chat);
  if (!prompt.ok()) return in_field(prompt.error(), "messages");
  return prompt;
}

Result<InputProcessor::Prompt> InputProcessor::encode(const api::Request& request) const {
  const api::Prompt& prompt = request.prompt;
  if (request.infill && !std::holds_alternative<std::string>(prompt))
    return invalid_field("suffix", "needs a prompt that is text");
  if (const auto* tokens = std::get_if<std::vector<api::TokenId>>(&prompt)) return Prompt{*tokens};
  if (const auto* chat = std::get_if<api::Chat>(&prompt)) return encode(*chat, true);
  const auto& text = std::get<std::string>(prompt);
  MISER_TRY(check_bytes(text, "prompt"));
  if (request.infill) return encode_infill(text, request);
  MISER_ASSIGN(std::vector<api::TokenId> tokens,
               request.token_rules.add_special ? tokenizer_.encode_prompt(text) : tokenizer_.encode(text));
  return Prompt{std::move(tokens)};
}

Result<InputProcessor::Prompt> InputProcessor::encode_infill(const std::string& prefix,
                                                             const api::Request& request) const {
  if (!infill_) {
    Error error = invalid_field("suffix",
                                "needs a model that can fill in the middle, and this one's vocabulary has no tokens "
                                "for it, such as <|fim_prefix|>");
    error.code = "unsupported_parameter";
    return error;
  }
  const api::Infill& infill = *request.infill;
  MISER_TRY(check_bytes(infill.suffix, "prompt"));
  if (infill.files) {
    for (const api::Infill::File& file : *infill.files) MISER_TRY(check_bytes(file.text, "prompt"));
  }
  const int reply_room = std::clamp(request.max_tokens.value_or(limits_.context), 1, std::max(1, limits_.context / 4));
  MISER_ASSIGN(text::InfillFormat::Prompt framed,
               infill_->encode(tokenizer_, prefix, infill, limits_.context - reply_room));
  Prompt prompt = {std::move(framed.tokens)};
  if (framed.files_dropped > 0)
    prompt.warnings.push_back(fmt::format("the first {} of input_extra did not fit the context", framed.files_dropped));
  return prompt;
}

Result<InputProcessor::Prompt> InputProcessor::encode(const api::Chat& chat, bool must_fit) const {
  MISER_ASSIGN(ChatPrompter::Prompt prompt, render(chat));
  text::MarkedText& rendered = prompt.text;
  if (must_fit) MISER_TRY(check_bytes(rendered.text, "messages"));
  MISER_ASSIGN(std::vector<api::TokenId> tokens,
               options_.parse_control_tokens ? tokenizer_.encode(rendered.text) : tokenizer_.encode(rendered));
  return Prompt{std::move(tokens), std::move(rendered.text), std::move(prompt.warnings)};
}

Result<std::vector<api::TokenId>> InputProcessor::encode_chat(const api::Chat& chat) const {
  MISER_ASSIGN(Prompt prompt, encode(chat, false));
  return std::move(prompt.tokens);
}

Status InputProcessor::check_bytes(std::string_view text, std::string_view field) const {
  if (text.size() <= std::max(kAlwaysTokenizedBytes, kMostBytesPerPosition * limits_.context)) return {};
  return api::context_overflow(0, limits_.context, field);
}

Status InputProcessor::check_prompt(std::span<const api::TokenId> tokens, std::string_view field) const {
  if (tokens.empty()) return invalid_field(field, "must give at least one token");
  if (std::ssize(tokens) >= limits_.context)
    return api::context_overflow(static_cast<int>(tokens.size()), limits_.context, field);
  // Tokenized text too: a tokenizer may have added tokens that the model has no embedding for.
  for (const api::TokenId token : tokens) MISER_TRY(check_token(token, field));
  return {};
}

Status InputProcessor::check_token(api::TokenId token, std::string_view field) const {
  if (token >= 0 && token < limits_.vocabulary) return {};
  return invalid_field(field, "has the token id {}, but the model's ids go from 0 to {}", token,
                       limits_.vocabulary - 1);
}

Result<api::Sampling> InputProcessor::sampling_for(const api::Request& request) const {
  const api::SamplingOptions& asked = request.sampling;
  api::Sampling sampling = options_.defaults;
  sampling.temperature = asked.temperature.value_or(sampling.temperature);
  sampling.top_k = asked.top_k.value_or(sampling.top_k);
  sampling.top_p = asked.top_p.value_or(sampling.top_p);
  sampling.min_p = asked.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = asked.repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.presence_penalty = asked.presence_penalty.value_or(sampling.presence_penalty);
  sampling.frequency_penalty = asked.frequency_penalty.value_or(sampling.frequency_penalty);
  sampling.seed = asked.seed ? static_cast<uint64_t>(*asked.seed) : random_seed();
  sampling.logit_bias = asked.logit_bias;
  sampling.penalty_window = asked.penalty_window.value_or(sampling.penalty_window);
  for (const api::TokenId token : options_.schedule.stop_tokens) {
    if (request.ignore_eos && std::ranges::count(request.token_rules.stop_tokens, token) == 0)
      sampling.banned.push_back(token);
  }
  sampling.prompt_logprobs = request.prompt_logprobs.value_or(-1);
  sampling.top_logprobs = request.top_logprobs.value_or(-1);

  MISER_TRY(check_sampling(sampling));
  for (const api::TokenBias& entry : sampling.logit_bias) MISER_TRY(check_token(entry.token, "logit_bias"));
  return sampling;
}

schedule::Job job_for(const api::Envelope& envelope, const Options& options) {
  schedule::Job job = {.tenant = envelope.tenant, .tier = envelope.tier, .received = envelope.received};
  // It starts with a number, so it is neither a private scope nor that of pinned prompts.
  if (options.cache && envelope.cache) job.scope = fmt::format("{} {}", envelope.tenant, envelope.cache_salt);
  // A tenant's number follows the order of the keys, which another start may change.
  if (options.cache_files && !job.scope.empty()) {
    const std::string owner = envelope.account ? envelope.account->id : std::to_string(envelope.tenant);
    job.disk_scope = fmt::format("{} {}", owner, envelope.cache_salt);
  }
  if (envelope.deadline) job.deadline = *envelope.deadline;
  return job;
}

Result<api::Tokenized> tokenize_text(const text::Tokenizer& tokenizer, const api::Prompt& prompt,
                                     api::TokenizeOptions options) {
  if (std::holds_alternative<api::Chat>(prompt)) return invalid_field("messages", "needs a model that chats");
  api::Tokenized result;
  if (const auto* const words = std::get_if<std::string>(&prompt); words == nullptr) {
    result.ids = std::get<std::vector<api::TokenId>>(prompt);
  } else if (options.parse_special) {
    MISER_ASSIGN(result.ids, options.add_special ? tokenizer.encode_prompt(*words) : tokenizer.encode(*words));
  } else {
    MISER_ASSIGN(result.ids, tokenizer.encode(text::MarkedText{*words}));
    const text::Tokenizer::Frame frame = options.add_special ? tokenizer.frame() : text::Tokenizer::Frame();
    result.ids.insert(result.ids.begin(), frame.prefix.begin(), frame.prefix.end());
    result.ids.insert(result.ids.end(), frame.suffix.begin(), frame.suffix.end());
  }
  for (size_t i = 0; options.with_pieces && i < result.ids.size(); ++i)
    result.pieces.emplace_back(tokenizer.bytes(result.ids[i]));
  return result;
}

}  // namespace miser::runner
