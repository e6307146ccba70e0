#include "loop/measure/client/server_figures.h"

#include <simdjson.h>

#include "core/base/words.h"

namespace miser::measure {
namespace {

using Stated = simdjson::simdjson_result<simdjson::dom::element>;
using Figure = std::optional<double>;

constexpr double kMaxStatedTokens = 1e9;
constexpr double kMaxStatedMs = 1e10;
constexpr double kMsPerSecond = 1e3;
constexpr double kMsPerNanosecond = 1e-6;

Figure figure_of(const Stated& value) {
  double number = 0;
  return value.get(number) == simdjson::SUCCESS ? Figure(number) : std::nullopt;
}

void set_count(std::optional<int>& count, Figure figure) {
  if (figure && *figure >= 0 && *figure <= kMaxStatedTokens) count = static_cast<int>(*figure);
}

void set_ms(run::Ms& ms, Figure figure, double unit = 1) {
  if (figure && *figure >= 0 && *figure * unit <= kMaxStatedMs) ms = *figure * unit;
}

// Groq's and Cerebras's.
void read_seconds(const Stated& times, run::ServerTimes& server) {
  set_ms(server.queue, figure_of(times["queue_time"]), kMsPerSecond);
  set_ms(server.prefill, figure_of(times["prompt_time"]), kMsPerSecond);
  set_ms(server.decode, figure_of(times["completion_time"]), kMsPerSecond);
  set_ms(server.total, figure_of(times["total_time"]), kMsPerSecond);
}

void read_usage(const Stated& usage, run::Record& record) {
  run::Tokens& tokens = record.tokens;
  for (const char* key : {"input_tokens", "prompt_tokens"}) set_count(tokens.prompt, figure_of(usage[key]));
  for (const char* key : {"output_tokens", "completion_tokens"}) set_count(tokens.output, figure_of(usage[key]));
  set_count(tokens.cached, figure_of(usage["prompt_cache_hit_tokens"]));
  set_count(tokens.cached, figure_of(usage["prompt_tokens_details"]["cached_tokens"]));
  set_count(tokens.reasoning, figure_of(usage["reasoning_tokens"]));
  set_count(tokens.reasoning, figure_of(usage["completion_tokens_details"]["reasoning_tokens"]));
  if (!figure_of(usage["total_time"])) return;
  read_seconds(usage, record.server);
  if (record.server.total) *record.server.total += record.server.queue.value_or(0);  // Groq leaves the queue out
}

// llama.cpp's, which miser extends. Tokenizing grows with the prompt, so it counts as prefill.
void read_timings(const Stated& timings, run::Record& record) {
  const Figure cached = figure_of(timings["cache_n"]);
  const Figure computed = figure_of(timings["prompt_n"]);
  set_count(record.tokens.cached, cached);
  if (computed && !record.tokens.prompt) set_count(record.tokens.prompt, *computed + cached.value_or(0));
  set_count(record.tokens.output, figure_of(timings["predicted_n"]));
  if (const Figure prompt = figure_of(timings["prompt_ms"])) {
    set_ms(record.server.prefill, *prompt + figure_of(timings["tokenize_ms"]).value_or(0));
  }
  set_ms(record.server.queue, figure_of(timings["queue_ms"]));
  set_ms(record.server.decode, figure_of(timings["predicted_ms"]));
  set_ms(record.server.total, figure_of(timings["total_ms"]));
}

// vLLM's time to the first token starts after the queue.
void read_vllm_metrics(const Stated& metrics, run::ServerTimes& server) {
  set_ms(server.queue, figure_of(metrics["queue_time_ms"]));
  set_ms(server.prefill, figure_of(metrics["time_to_first_token_ms"]));
  set_ms(server.decode, figure_of(metrics["generation_time_ms"]));
}

void read_sglang_info(const Stated& info, run::Record& record) {
  const auto span = [&info](const char* from, const char* to) {
    const Figure start = figure_of(info[from]);
    const Figure end = figure_of(info[to]);
    return start && end && *start > 0 ? Figure(*end - *start) : std::nullopt;
  };
  read_usage(info, record);
  set_count(record.tokens.cached, figure_of(info["cached_tokens"]));
  set_ms(record.server.queue, figure_of(info["queue_time"]), kMsPerSecond);
  set_ms(record.server.prefill, span("forward_entry_time", "prefill_finished_time"), kMsPerSecond);
  set_ms(record.server.decode, span("prefill_finished_time", "request_finished_ts"), kMsPerSecond);
  set_ms(record.server.total, span("request_received_ts", "request_finished_ts"), kMsPerSecond);
}

void read_ollama_member(std::string_view key, Figure figure, run::Record& record) {
  if (key == "load_duration") set_ms(record.server.load, figure, kMsPerNanosecond);
  if (key == "prompt_eval_duration") set_ms(record.server.prefill, figure, kMsPerNanosecond);
  if (key == "eval_duration") set_ms(record.server.decode, figure, kMsPerNanosecond);
  if (key == "total_duration") set_ms(record.server.total, figure, kMsPerNanosecond);
  if (key == "prompt_eval_count") set_count(record.tokens.prompt, figure);
  if (key == "eval_count") set_count(record.tokens.output, figure);
}

// A description is the only place for a comma or a semicolon that separates nothing.
std::string without_quoted_strings(std::string_view text) {
  std::string rest;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (quoted && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      quoted = !quoted;
    } else if (!quoted || std::string_view(",;").find(text[at]) == std::string_view::npos) {
      rest += text[at];
    }
  }
  return rest;
}

std::vector<run::Stage> stages_of(std::string_view server_timing) {
  std::vector<run::Stage> stages;
  for (const std::string& metric : base::split(without_quoted_strings(server_timing), ',')) {
    const std::vector<std::string> parts = base::split(metric, ';');
    run::Ms ms;
    for (size_t i = 1; i < parts.size() && !ms; ++i) {
      const std::vector<std::string> pair = base::split(parts[i], '=');
      if (pair.size() == 2 && base::lower_case(pair[0]) == "dur") set_ms(ms, base::parse_number<double>(pair[1]));
    }
    if (ms && stages.size() < kMaxStages) stages.push_back({parts[0], *ms});
  }
  return stages;
}

}  // namespace

void read_figures(std::string_view key, simdjson::dom::element value, run::Record& record) {
  const Stated stated{simdjson::dom::element(value)};
  if (value.is_number()) return read_ollama_member(key, figure_of(stated), record);
  if (!value.is_object()) return;
  if (key == "usage") read_usage(stated, record);
  if (key == "x_groq" || key == "response" || key == "message") read_usage(stated["usage"], record);
  if (key == "timings") read_timings(stated, record);
  if (key == "metrics") read_vllm_metrics(stated, record.server);
  if (key == "meta_info") read_sglang_info(stated, record);
  if (key == "time_info") read_seconds(stated, record.server);
}

void read_figures(const net::ReplyHead& head, bool streamed, run::Record& record) {
  const auto figure = [&head](const char* name) { return base::parse_number<double>(head.header(name)); };
  record.server.stages = stages_of(head.header("server-timing"));
  if (streamed) return;
  if (!record.server.total) set_ms(record.server.total, figure("openai-processing-ms"));
  set_ms(record.server.total, figure("x-total-time"));
  set_ms(record.server.queue, figure("x-queue-time"));
  if (!record.tokens.prompt) set_count(record.tokens.prompt, figure("x-prompt-tokens"));
  if (!record.tokens.output) set_count(record.tokens.output, figure("x-generated-tokens"));
}

}  // namespace miser::measure
