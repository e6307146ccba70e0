#include "serving/wire/client/chunk.h"

#include <algorithm>
#include <array>

#include "core/base/words.h"
#include "serving/wire/client/events.h"
#include "serving/wire/client/figures.h"
#include "serving/wire/loose_json.h"

// Every relayed or measured token passes through here, so it reads simdjson's tape and builds no tree. Only members
// that a gateway passes on unread become Json.
namespace miser::wire {
namespace {

using namespace nodes;

// A parser keeps buffers of several times its largest document, which a gateway's memory budget would not see.
constexpr size_t kMostKeptParserBytes = size_t{256} << 10;

// Scores

float logprob_at(const Node& node) { return static_cast<float>(number_at(node).value_or(0)); }

api::TokenScore token_score_at(const Node& entry) {
  api::TokenScore score = {.logprob = logprob_at(entry["logprob"])};
  if (!node_as<dom::array>(entry["bytes"])) score.bytes = string_at(entry["token"]);
  for_items(entry["bytes"],
            [&](const Node& byte) { score.bytes += static_cast<char>(node_as<int64_t>(byte).value_or(0)); });
  return score;
}

// A chat's form: an entry for each token.
void read_score_entries(const Node& entries, std::vector<api::ScoredToken>& scores) {
  for_items(entries, [&](const Node& entry) {
    scores.push_back({token_score_at(entry)});
    for_items(entry["top_logprobs"], [&](const Node& other) { scores.back().top.push_back(token_score_at(other)); });
  });
}

// A completion's form: lists side by side.
void read_score_lists(const Node& logprobs, std::vector<api::ScoredToken>& scores) {
  const size_t first = scores.size();
  for_items(logprobs["token_logprobs"], [&](const Node& value) { scores.push_back({{.logprob = logprob_at(value)}}); });
  size_t next = first;
  for_items(logprobs["tokens"], [&](const Node& token) {
    if (next < scores.size()) scores[next++].chosen.bytes = string_at(token);
  });
  scores.resize(std::exchange(next, first));
  for_items(logprobs["top_logprobs"], [&](const Node& others) {
    if (next == scores.size()) return;
    std::vector<api::TokenScore>& top = scores[next++].top;
    for_members(others, [&](std::string_view token, const Node& value) {
      top.push_back({.bytes = std::string(token), .logprob = logprob_at(value)});
    });
  });
}

// The text of a string, a content part, or a list of those.
void append_words(const Node& node, std::string& words) {
  words += string_at(node);
  words += string_at(node["text"]);
  for_items(node, [&](const Node& part) { append_words(part, words); });
}

// Fills one Chunk from its document.
class DocumentWalker {
 public:
  DocumentWalker(const ChunkReader::Options& options, ChunkReader::Format format, StatedFigures& figures, Chunk& chunk)
      : options_(options), format_(format), figures_(figures), chunk_(chunk) {}

  void read(const Node& root) {
    for_members(root, [&](std::string_view key, const Node& value) { read_member(root, key, value); });
    if (format_ == ChunkReader::Format::ollama) read_ollama_line(root);
    if (format_ == ChunkReader::Format::llama_server) read_llama_server_event(root);
  }

 private:
  // The members of a server's own format mean nothing to a client of OpenAI's.
  bool keeps_unknown() const { return options_.relays && format_ == ChunkReader::Format::openai; }

  void keep(Json& unknown, std::string_view key, const Node& value) const {
    if (keeps_unknown()) append_member(unknown, key, node_tree(value));
  }

  void read_member(const Node& root, std::string_view key, const Node& value) {
    if (key == "choices") {
      chunk_.is_malformed |= !node_as<dom::array>(value);
      for_items(value, [this](const Node& choice) { read_choice(choice); });
    } else if (key == "id" || key == "created" || key == "model" || key == "service_tier" || key == "obfuscation" ||
               key == "context" || key == "served_by") {
      // A gateway writes its own.
    } else if (key == "error" || key == "object") {
      if (key == "error" ? reports_error(value) : string_at(value) == "error") chunk_.error = node_text(root);
    } else if (key == "system_fingerprint") {
      if (options_.relays) chunk_.fingerprint = string_at(value);
    } else if (key == "warnings") {
      if (options_.relays) for_items(value, [this](const Node& warning) { read_warning(warning); });
    } else if (!read_figures(key, value)) {
      read_extension(root, key, value);
      keep(chunk_.unknown, key, value);
    }
  }

  void read_warning(const Node& warning) {
    const auto text = node_as<std::string_view>(warning);
    chunk_.warnings.push_back(text ? std::string(*text) : node_text(warning));
  }

  void read_extension(const Node& root, std::string_view key, const Node& value) {
    if (key == "type" && string_at(value) == "error") chunk_.error = node_text(root);
    if (key == "x_groq" && is_filled(value["error"])) chunk_.error = node_text(value);
    if (key == "done") chunk_.done = node_as<bool>(value);
    if (key == "outputs") chunk_.has_tensors = node_as<dom::array>(value).has_value();
    if (key == "data")
      for_items(value, [&](const Node& item) { chunk_.has_embedding |= is_filled(item["embedding"]); });
    if (key == "done_reason" && format_ != ChunkReader::Format::ollama && !options_.relays)
      chunk_.choices.push_back({.finish_reason = std::string(string_at(value))});
  }

  // For a member of the document or of a choice. True if a gateway writes that member anew.
  bool read_figures(std::string_view key, const Node& value) {
    if (const auto number = number_at(value)) read_ollama_figure(key, *number, figures_);
    if (node_as<dom::object>(value)) {
      if (key == "usage") read_whole_usage(value);
      if (key == "x_groq" || key == "response" || key == "message") read_whole_usage(value["usage"]);
      if (key == "timings") read_timings(value, figures_);
      if (key == "metrics") read_vllm_metrics(value, figures_);
      if (key == "meta_info") read_sglang_info(value, figures_);
      if (key == "time_info") read_times_in_seconds(value, figures_);
    }
    return key == "usage" || key == "timings";
  }

  void read_whole_usage(const Node& usage) {
    if (!read_usage(usage, figures_) || !keeps_unknown()) return;
    if (Json unknown = unknown_usage_of(usage); !unknown.is_null()) figures_.unknown_usage = std::move(unknown);
  }

  void read_choice(const Node& sent) {
    chunk_.is_malformed |= !node_as<dom::object>(sent);
    Chunk::Choice& choice = chunk_.choices.emplace_back();
    std::string_view completion;
    Json unknown;
    for_members(sent, [&](std::string_view key, const Node& value) {
      // Perplexity sends the whole message so far beside each delta.
      if (key == "delta" || (key == "message" && !is_present(sent["delta"]))) {
        read_message(value, choice);
      } else if (key == "index") {
        choice.index = count_at(value);
      } else if (key == "text") {
        completion = string_at(value);
      } else if (key == "finish_reason") {
        set_finish_reason(string_at(value), choice);
      } else if (key == "error") {
        if (reports_error(value)) chunk_.error = node_text(sent);
      } else if (key == "logprobs" && !options_.raw_logprobs) {
        if (options_.relays) read_score_entries(value["content"], choice.scores);
        if (options_.relays) read_score_lists(value, choice.scores);
      } else if (!read_figures(key, value)) {
        // SGLang's and vLLM's names for the stop string.
        if (key == "matched_stop" || key == "stop_reason") choice.stop = string_at(value);
        keep(unknown, key, value);
      }
    });
    if (choice.text.empty()) choice.text = completion;
    // OpenRouter may say "stop" where its provider's own word says that the reply was cut off.
    if (choice.finish_reason == "stop" &&
        finish_named(string_at(sent["native_finish_reason"])) == api::FinishReason::length)
      choice.finish_reason = "length";
    if (!unknown.is_null()) append_member(choice.unknown, "choice", std::move(unknown));
  }

  static void set_finish_reason(std::string_view reason, Chunk::Choice& choice) {
    if (base::lower_case(reason) != "null") choice.finish_reason = reason;
  }

  void read_message(const Node& message, Chunk::Choice& choice) const {
    Json unknown;
    std::string_view reasoning;
    for_members(message, [&](std::string_view key, const Node& value) {
      if (key == "content") {
        read_content(value, choice, unknown);
      } else if (key == "reasoning" || key == "reasoning_content") {
        if (!string_at(value).empty()) reasoning = string_at(value);  // some servers send the same text as both
      } else if (key == "tool_calls") {
        for_items(value, [&](const Node& call) { choice.calls.push_back(call_piece(call)); });
      } else if (key == "function_call") {
        // Beside tool_calls, it repeats the first of them.
        choice.has_legacy_call = node_as<dom::object>(value) && !is_filled(message["tool_calls"]);
        if (choice.has_legacy_call) read_function(value, choice.calls.emplace_back(CallPiece{.index = 0}));
      } else if (key != "role") {
        if (key == "refusal") choice.refusal = string_at(value);
        keep(unknown, key, value);
      }
    });
    choice.reasoning.insert(0, reasoning);
    if (!unknown.is_null()) append_member(choice.unknown, "message", std::move(unknown));
  }

  // Mistral's reasoning models send a list of parts.
  void read_content(const Node& content, Chunk::Choice& choice, Json& unknown) const {
    if (const auto text = node_as<std::string_view>(content)) {
      choice.text = *text;
      return;
    }
    Json others;
    const auto read_part = [&](const Node& part) {
      const std::string_view type = string_at(part["type"]);
      const bool is_untyped_text = type.empty() && (is_filled(part["text"]) || node_as<std::string_view>(part));
      if (type == "text" || type == "output_text" || is_untyped_text) {
        append_words(part, choice.text);
      } else if (loose::is_among(type, "thinking reasoning reasoning_text")) {
        for (const char* key : {"thinking", "reasoning", "summary", "text"}) append_words(part[key], choice.reasoning);
      } else if (keeps_unknown()) {
        others.push_back(node_tree(part));
      }
    };
    if (node_as<dom::object>(content)) read_part(content);
    for_items(content, read_part);
    if (!others.is_null()) append_member(unknown, "content_parts", std::move(others));
  }

  static void read_function(const Node& function, CallPiece& piece) {
    piece.name = string_at(function["name"]);
    const Node arguments = function[piece.is_custom ? "input" : "arguments"];
    if (const auto text = node_as<std::string_view>(arguments)) {
      piece.arguments = *text;
    } else if (is_present(arguments)) {
      piece.arguments = base::to_text(node_tree(arguments));
    }
  }

  CallPiece call_piece(const Node& call) const {
    CallPiece piece = {.id = std::string(string_at(call["id"])),
                       .is_custom = node_as<dom::object>(call["custom"]).has_value()};
    const Node function = call[piece.is_custom ? "custom" : "function"];
    const bool is_ollama = format_ == ChunkReader::Format::ollama;
    if (const auto index = number_at((is_ollama ? function : call)["index"]); index >= 0) piece.index = index;
    read_function(function, piece);
    for_members(call, [&](std::string_view key, const Node& value) {
      if (!loose::is_among(key, "index id type function custom")) keep(piece.unknown, key, value);
    });
    return piece;
  }

  void read_ollama_line(const Node& line) {
    Chunk::Choice& choice = chunk_.choices.emplace_back();
    choice.text = string_at(line["response"]);
    choice.reasoning.append(string_at(line["thinking"])).append(string_at(line["message"]["thinking"]));
    read_message(line["message"], choice);
    set_finish_reason(string_at(line["done_reason"]), choice);
    read_score_entries(line["logprobs"], choice.scores);
  }

  void read_llama_server_event(const Node& event) {
    Chunk::Choice& choice = chunk_.choices.emplace_back();
    choice.index = count_at(event["index"]);
    choice.text = string_at(event["content"]);
    read_score_entries(event["completion_probabilities"], choice.scores);
    if (node_as<bool>(event["stop"]) != true) return;
    const std::string_view how = string_at(event["stop_type"]);
    choice.finish_reason = how == "limit" ? "length" : how == "eos" || how == "word" ? "stop" : "unstated";
    set_count(figures_.prompt_tokens, number_at(event["tokens_evaluated"]));
    set_count(figures_.output_tokens, number_at(event["tokens_predicted"]));
  }

  const ChunkReader::Options& options_;
  ChunkReader::Format format_;
  StatedFigures& figures_;
  Chunk& chunk_;
};

// A web framework's own error, such as FastAPI's {"detail": "..."}, which is in no API's form.
bool is_framework_error(const Node& root) {
  const auto members = node_as<dom::object>(root);
  if (!members || (!is_filled(root["detail"]) && !node_as<std::string_view>(root["message"]))) return false;
  const auto is_failed = [&](const char* key) { return count_at(root[key]) >= 400 && count_at(root[key]) < 600; };
  return (members->size() == 1 && is_filled(root["detail"])) ||
         std::ranges::any_of(std::array{"status", "status_code", "statusCode"}, is_failed);
}

bool mentions_any(std::string_view finish_reason, std::initializer_list<std::string_view> words) {
  const std::string reason = base::lower_case(finish_reason);
  return std::ranges::any_of(words, [&](std::string_view word) { return reason.find(word) != std::string::npos; });
}

}  // namespace

// The names are those of OpenAI, Anthropic, Gemini, Bedrock, Cohere, Mistral, Together, TGI and Zhipu. Gemini puts its
// own reason after a colon.
std::optional<api::FinishReason> finish_named(std::string_view finish_reason) {
  const std::string name = base::lower_case(finish_reason.substr(0, finish_reason.find(':')));
  if (loose::is_among(name, "stop eos eos_token end_turn stop_sequence complete")) return api::FinishReason::stop;
  if (loose::is_among(name, "length model_length max_tokens model_context_window_exceeded"))
    return api::FinishReason::length;
  if (loose::is_among(name, "tool_calls tool_call function_call tool_use")) return api::FinishReason::tool_calls;
  if (loose::is_among(name,
                      "content_filter content_filtered guardrail_intervened safety refusal recitation language "
                      "prohibited_content blocklist spii sensitive"))
    return api::FinishReason::filtered;
  return std::nullopt;
}

bool is_botched_call(std::string_view finish_reason) {
  return mentions_any(finish_reason, {"malformed", "unexpected_tool_call"});
}

bool is_failure(std::string_view finish_reason) {
  return !finish_reason.empty() &&
         (is_botched_call(finish_reason) ||
          mentions_any(finish_reason, {"error", "abort", "fail", "timeout", "timed_out", "cancel", "insufficient"}));
}

std::optional<Chunk> ChunkReader::read(std::string_view document, std::string_view label) {
  thread_local dom::parser shared_parser;
  std::optional<dom::parser> own_parser;
  dom::parser& parser =
      options_.relays && document.size() > kMostKeptParserBytes ? own_parser.emplace() : shared_parser;
  Node root = simdjson::UNINITIALIZED;
  if (!surrogates_.holds_half()) root = parser.parse(document.data(), document.size());
  // simdjson refuses half of a surrogate pair, a byte-order mark and integers beyond 64 bits.
  if (root.error() != simdjson::SUCCESS) {
    const Result<Json> mended = surrogates_.parse(document);
    if (!mended.ok()) return std::nullopt;
    const std::string text = base::to_text(*mended);
    root = parser.parse(text.data(), text.size());
    if (root.error() != simdjson::SUCCESS) return std::nullopt;
  }
  std::optional<Chunk> chunk(std::in_place);
  chunk->is_malformed = !node_as<dom::object>(root);
  const bool is_own = options_.format == Format::application;
  const Format format = is_own ? format_of(root) : options_.format;
  if (format == Format::messages) {
    read_messages_event(root, events_, figures_, *chunk);
  } else if (format == Format::responses) {
    read_responses_event(root, events_, figures_, *chunk);
    for (Chunk::Choice& choice : chunk->choices) {
      if (options_.relays && !choice.refusal.empty()) choice.unknown["message"]["refusal"] = choice.refusal;
    }
  } else {
    DocumentWalker(options_, format, figures_, *chunk).read(root);
  }
  if (format == Format::application) {
    read_application_event(root, label, options_.pointer, figures_, *chunk);
  } else if (is_own && !options_.pointer.empty()) {
    narrow_to_pointer(root, options_.pointer, *chunk);
  }
  if (options_.pointer != "/detail" && is_framework_error(root)) chunk->error = node_text(root);
  return chunk;
}

}  // namespace miser::wire
