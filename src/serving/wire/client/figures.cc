#include "serving/wire/client/figures.h"

#include <algorithm>

namespace miser::wire {
namespace {

using namespace nodes;

constexpr double kMostStatedTokens = 1e9;
constexpr double kMostStatedMs = 1e10;
constexpr double kMsPerSecond = 1e3;
constexpr double kMsPerNanosecond = 1e-6;

}  // namespace

void set_count(std::optional<int>& count, std::optional<double> value) {
  if (value && *value >= 0 && *value <= kMostStatedTokens) count = static_cast<int>(*value);
}

void set_ms(std::optional<double>& ms, std::optional<double> value, double ms_per_unit) {
  if (value && *value >= 0 && *value * ms_per_unit <= kMostStatedMs) ms = *value * ms_per_unit;
}

// Groq's and Cerebras's.
void read_times_in_seconds(const Node& times, StatedFigures& figures) {
  set_ms(figures.queue_ms, number_at(times["queue_time"]), kMsPerSecond);
  set_ms(figures.prefill_ms, number_at(times["prompt_time"]), kMsPerSecond);
  set_ms(figures.decode_ms, number_at(times["completion_time"]), kMsPerSecond);
  set_ms(figures.total_ms, number_at(times["total_time"]), kMsPerSecond);
}

bool read_usage(const Node& usage, StatedFigures& figures) {
  if (number_at(usage["total_time"])) {
    read_times_in_seconds(usage, figures);
    if (figures.total_ms) *figures.total_ms += figures.queue_ms.value_or(0);  // Groq leaves the queue out
  }
  std::optional<int> prompt;
  std::optional<int> output;
  for (const char* key : {"input_tokens", "prompt_tokens"}) set_count(prompt, number_at(usage[key]));
  for (const char* key : {"output_tokens", "completion_tokens"}) set_count(output, number_at(usage[key]));
  if (prompt.value_or(0) == 0 && output.value_or(0) == 0) return false;
  figures.has_usage = true;
  if (prompt) figures.prompt_tokens = prompt;
  if (output) figures.output_tokens = output;
  for (const Node& cached :
       {usage["cached_tokens"], usage["prompt_cache_hit_tokens"], usage["prompt_tokens_details"]["cached_tokens"],
        usage["input_tokens_details"]["cached_tokens"]})
    set_count(figures.cached_tokens, number_at(cached));
  for (const Node& written :
       {usage["cache_creation_input_tokens"], usage["prompt_tokens_details"]["cache_write_tokens"],
        usage["input_tokens_details"]["cache_write_tokens"]})
    set_count(figures.cache_write_tokens, number_at(written));
  set_count(figures.reasoning_tokens, std::max({number_at(usage["reasoning_tokens"]),
                                                number_at(usage["output_tokens_details"]["reasoning_tokens"]),
                                                number_at(usage["completion_tokens_details"]["reasoning_tokens"])}));
  return true;
}

// A total that is not the sum stays: Gemini's also counts the reasoning.
Json unknown_usage_of(const Node& usage) {
  const int sum = count_at(usage["prompt_tokens"]) + count_at(usage["completion_tokens"]);
  Json unknown;
  for_members(usage, [&](std::string_view key, const Node& value) {
    const bool is_sum = key == "total_tokens" && number_at(value).value_or(sum) == sum;
    if (!is_sum && key != "prompt_tokens" && key != "completion_tokens") append_member(unknown, key, node_tree(value));
  });
  return unknown;
}

// llama.cpp's, which miser extends. Tokenizing grows with the prompt, so it counts as prefill.
void read_timings(const Node& timings, StatedFigures& figures) {
  const std::optional<double> cached = number_at(timings["cache_n"]);
  set_count(figures.cached_tokens, cached);
  if (!figures.has_usage) {
    if (const auto computed = number_at(timings["prompt_n"]))
      set_count(figures.prompt_tokens, *computed + cached.value_or(0));
    set_count(figures.output_tokens, number_at(timings["predicted_n"]));
  }
  figures.drafts = {count_at(timings["draft_n"]), count_at(timings["draft_n_accepted"])};
  if (const auto prefill = number_at(timings["prompt_ms"]))
    set_ms(figures.prefill_ms, *prefill + number_at(timings["tokenize_ms"]).value_or(0));
  set_ms(figures.queue_ms, number_at(timings["queue_ms"]));
  set_ms(figures.decode_ms, number_at(timings["predicted_ms"]));
  set_ms(figures.total_ms, number_at(timings["total_ms"]));
}

// vLLM's time to the first token starts after the queue.
void read_vllm_metrics(const Node& metrics, StatedFigures& figures) {
  set_ms(figures.queue_ms, number_at(metrics["queue_time_ms"]));
  set_ms(figures.prefill_ms, number_at(metrics["time_to_first_token_ms"]));
  set_ms(figures.decode_ms, number_at(metrics["generation_time_ms"]));
}

void read_sglang_info(const Node& info, StatedFigures& figures) {
  const auto span = [&info](const char* from, const char* to) {
    const std::optional<double> start = number_at(info[from]);
    const std::optional<double> end = number_at(info[to]);
    return start && end && *start > 0 ? std::optional(*end - *start) : std::nullopt;
  };
  read_usage(info, figures);
  set_ms(figures.queue_ms, number_at(info["queue_time"]), kMsPerSecond);
  set_ms(figures.prefill_ms, span("forward_entry_time", "prefill_finished_time"), kMsPerSecond);
  set_ms(figures.decode_ms, span("prefill_finished_time", "request_finished_ts"), kMsPerSecond);
  set_ms(figures.total_ms, span("request_received_ts", "request_finished_ts"), kMsPerSecond);
}

void read_ollama_figure(std::string_view key, double value, StatedFigures& figures) {
  if (key == "load_duration") set_ms(figures.load_ms, value, kMsPerNanosecond);
  if (key == "prompt_eval_duration") set_ms(figures.prefill_ms, value, kMsPerNanosecond);
  if (key == "eval_duration") set_ms(figures.decode_ms, value, kMsPerNanosecond);
  if (key == "total_duration") set_ms(figures.total_ms, value, kMsPerNanosecond);
  if (key == "prompt_eval_count") set_count(figures.prompt_tokens, value);
  if (key == "eval_count") set_count(figures.output_tokens, value);
}

}  // namespace miser::wire
