#include "loop/traces/formats/conventions.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/base/words.h"

namespace miser::traces {
namespace {

using Rules = std::unordered_map<std::string_view, Rule>;

constexpr double kSecondMs = 1000;

Rules make_rules() {
  Rules rules;
  const auto add = [&](Rule rule, std::initializer_list<std::string_view> keys) {
    for (const std::string_view key : keys) rules.emplace(key, rule);
  };
  // Each key has a lower rank than the next.
  const auto in_order = [&](Meaning meaning, std::initializer_list<std::string_view> keys) {
    int rank = 0;
    for (const std::string_view key : keys) rules.emplace(key, Rule{meaning, rank++});
  };
  using enum Meaning;
  in_order(kind, {"miser.span.kind", "ai.operationId", "openinference.span.kind", "langfuse.observation.type",
                  "gen_ai.operation.name", "llm.request.type", "traceloop.span.kind"});
  in_order(model, {"gen_ai.request.model", "llm.model_name", "embedding.model_name", "reranker.model_name",
                   "ai.model.id", "langfuse.observation.model.name", "gen_ai.response.model"});
  add({tool_name}, {"ai.toolCall.name", "haystack.component.name"});
  in_order(prompt_tokens, {"gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt",
                           "ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"});
  in_order(cached_tokens,
           {"gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens",
            "llm.token_count.prompt_details.cache_read", "ai.usage.cachedInputTokens", "gen_ai.usage.cached_tokens",
            "gen_ai.usage.cache_read_tokens", "gen_ai.usage.details.cache_read_input_tokens"});
  in_order(cache_write_tokens, {"gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens",
                                "llm.token_count.prompt_details.cache_write"});
  in_order(output_tokens, {"gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion",
                           "ai.usage.outputTokens", "ai.usage.completionTokens"});
  in_order(reasoning_tokens,
           {"gen_ai.usage.reasoning.output_tokens", "llm.token_count.completion_details.reasoning",
            "gen_ai.usage.reasoning_tokens", "llm.usage.reasoning_tokens", "ai.usage.reasoningTokens"});
  add({usage}, {"langfuse.observation.usage_details"});
  add({first_token, 0, kSecondMs}, {"gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token"});
  add({first_token, 1}, {"ai.response.msToFirstChunk", "ai.stream.msToFirstChunk"});
  add({first_token_at}, {"langfuse.observation.completion_start_time"});
  add({queue, 0, kSecondMs}, {"gen_ai.latency.time_in_queue"});
  add({prefill, 0, kSecondMs}, {"gen_ai.latency.time_in_model_prefill"});
  in_order(streamed, {"gen_ai.request.stream", "llm.is_streaming", "gen_ai.is_streaming"});
  add({parameters}, {"llm.invocation_parameters"});
  add({error_type}, {"error.type"});
  add({exception_type}, {"exception.type"});
  in_order(http_status, {"http.response.status_code", "http.status_code"});
  in_order(http_method, {"http.request.method", "http.method"});
  in_order(url, {"url.full", "http.url"});
  in_order(route, {"http.route", "url.path", "http.target"});
  add({rpc}, {"rpc.system", "rpc.system.name"});
  add({database}, {"db.system", "db.system.name"});
  add({input_sketch}, {"miser.input.sketch"});
  add({output_sketch}, {"miser.output.sketch"});

  add({tools}, {"gen_ai.tool.definitions", "ai.prompt.tools"});
  add({system}, {"gen_ai.system_instructions"});
  add({input}, {"gen_ai.input.messages", "ai.prompt.messages", "gen_ai.tool.call.arguments", "ai.toolCall.args",
                "gen_ai.retrieval.query.text"});
  add({input, kIndexedRank}, {"llm.prompts", "reranker.query", "gen_ai.prompt"});
  add({input, 2}, {"input.value", "ai.prompt", "ai.value", "ai.values"});
  add({input, 3}, {"langfuse.observation.input", "traceloop.entity.input"});
  add({output}, {"gen_ai.output.messages", "gen_ai.tool.call.result", "gen_ai.retrieval.documents", "ai.response.text",
                 "ai.response.toolCalls", "ai.response.object", "ai.toolCall.result"});
  add({output, kIndexedRank}, {"gen_ai.completion"});
  add({output, 2}, {"output.value"});
  add({output, 3}, {"langfuse.observation.output", "traceloop.entity.output"});
  return rules;
}

constexpr std::pair<std::string_view, Meaning> kIndexedLists[] = {
    {"llm.input_messages.", Meaning::input},
    {"llm.output_messages.", Meaning::output},
    {"llm.tools.", Meaning::tools},
    {"llm.prompts.", Meaning::input},
    {"llm.choices.", Meaning::output},
    {"retrieval.documents.", Meaning::output},
    {"embedding.embeddings.", Meaning::input},
    {"reranker.input_documents.", Meaning::input},
    {"reranker.output_documents.", Meaning::output},
    {"gen_ai.prompt.", Meaning::input},
    {"gen_ai.completion.", Meaning::output},
    {"llm.request.functions.", Meaning::tools},
};
// The last parts of their keys that hold text. Others hold roles, ids, scores and vectors.
constexpr auto kTextFields = std::to_array<std::string_view>(
    {"content", "text", "url", "name", "arguments", "json_schema", "description", "parameters", "user"});

// A kind's first name is its own.
constexpr std::pair<std::string_view, SpanKind> kKindNames[] = {
    {"other", SpanKind::other},
    {"model", SpanKind::model},
    {"llm", SpanKind::model},
    {"chat", SpanKind::model},
    {"completion", SpanKind::model},
    {"text_completion", SpanKind::model},
    {"generate_content", SpanKind::model},
    {"generation", SpanKind::model},
    {"embedding", SpanKind::embedding},
    {"embeddings", SpanKind::embedding},
    {"retrieval", SpanKind::retrieval},
    {"retriever", SpanKind::retrieval},
    {"rerank", SpanKind::rerank},
    {"reranker", SpanKind::rerank},
    {"tool", SpanKind::tool},
    {"execute_tool", SpanKind::tool},
    {"ai.toolcall", SpanKind::tool},
    {"guardrail", SpanKind::guardrail},
    {"agent", SpanKind::agent},
    {"invoke_agent", SpanKind::agent},
    {"chain", SpanKind::chain},
    {"invoke_workflow", SpanKind::chain},
    {"workflow", SpanKind::chain},
    {"task", SpanKind::chain},
    {"http", SpanKind::http},
};

}  // namespace

std::optional<Rule> rule_for(std::string_view key) {
  static const Rules rules = make_rules();
  if (const auto found = rules.find(key); found != rules.end()) return found->second;
  for (const auto& [prefix, meaning] : kIndexedLists) {
    if (!key.starts_with(prefix) || key.find_first_of("0123456789", prefix.size()) != prefix.size()) continue;
    if (std::ranges::count(kTextFields, key.substr(key.rfind('.') + 1)) > 0) return Rule{meaning, kIndexedRank};
  }
  return std::nullopt;
}

std::optional<SpanKind> kind_named(std::string_view value) {
  const std::string name = base::lower_case(value);
  for (const auto& [known, kind] : kKindNames) {
    if (name == known) return kind;
  }
  if (!name.starts_with("ai.")) return std::nullopt;
  // In the AI SDK, ai.generateText wraps one ai.generateText.doGenerate for each call of the model.
  if (name.ends_with(".dogenerate") || name.ends_with(".dostream")) return SpanKind::model;
  if (name.ends_with(".dorerank")) return SpanKind::rerank;
  return name.ends_with(".doembed") ? SpanKind::embedding : SpanKind::chain;
}

std::string_view name_of(SpanKind kind) {
  return std::ranges::find(kKindNames, kind, [](const auto& entry) { return entry.second; })->first;
}

bool is_vector_store(std::string_view database) {
  static constexpr auto kStores = std::to_array<std::string_view>(
      {"chroma", "chromadb", "pinecone", "qdrant", "weaviate", "milvus", "lancedb", "marqo"});
  return std::ranges::count(kStores, base::lower_case(database)) > 0;
}

bool marks_first_token(std::string_view event) {
  return event == "First Token Stream Event" || event == "llm.content.completion.chunk" ||
         event == "gen_ai.content.completion.chunk" || event == "ai.stream.firstChunk" || event == "first_token";
}

}  // namespace miser::traces
