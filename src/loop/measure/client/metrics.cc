#include "loop/measure/client/metrics.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"

namespace miser::measure {
namespace {

// Without "_total", which servers have added to their counters over time.
const std::map<std::string_view, std::string_view>& common_metric_names() {
  static const std::map<std::string_view, std::string_view> kNames = {
      {"process_resident_memory_bytes", "memory_bytes"},
      {"llamacpp:requests_processing", "running"},
      {"llamacpp:requests_deferred", "waiting"},
      {"llamacpp:kv_cache_usage_ratio", "kv_usage"},
      {"llamacpp:prompt_seconds", "prefill_seconds"},
      {"miser_preemptions", "preemptions"},
      {"miser_disk_pages_read", "disk_pages"},
      {"miser_disk_pages_written", "disk_pages"},
      {"miser_cached_tokens", "cache_hits"},
      {"miser_prompt_tokens", "cache_queries"},
      {"vllm:num_requests_running", "running"},
      {"vllm:num_requests_waiting", "waiting"},
      {"vllm:kv_cache_usage_perc", "kv_usage"},
      {"vllm:gpu_cache_usage_perc", "kv_usage"},
      {"vllm:num_preemptions", "preemptions"},
      {"vllm:prefix_cache_hits", "cache_hits"},
      {"vllm:prefix_cache_queries", "cache_queries"},
      {"vllm:request_queue_time_seconds_sum", "queue_seconds"},
      {"vllm:request_queue_time_seconds_count", "queue_count"},
      {"vllm:request_prefill_time_seconds_sum", "prefill_seconds"},
      {"vllm:request_prefill_time_seconds_count", "prefill_count"},
      {"sglang:num_running_reqs", "running"},
      {"sglang:num_queue_reqs", "waiting"},
      {"sglang:token_usage", "kv_usage"},
      {"sglang:queue_time_seconds_sum", "queue_seconds"},
      {"sglang:queue_time_seconds_count", "queue_count"},
      {"tgi_batch_current_size", "running"},
      {"tgi_queue_size", "waiting"},
      {"tgi_request_queue_duration_sum", "queue_seconds"},
      {"tgi_request_queue_duration_count", "queue_count"},
      {"tgi_batch_forward_duration_sum", "prefill_seconds"},
      {"tgi_batch_forward_duration_count", "prefill_count"},
  };
  return kNames;
}

// NAME[{LABELS}] VALUE [TIMESTAMP]
void read_series(std::string_view line, run::MetricsSample& sample) {
  std::string_view name = line.substr(0, line.find_first_of("{ \t"));
  const size_t labels_end = line.rfind('}');
  const std::string_view rest =
      base::trimmed(line.substr(labels_end == std::string::npos ? name.size() : labels_end + 1));
  if (name.ends_with("_total")) name.remove_suffix(6);
  const auto common = common_metric_names().find(name);
  if (common == common_metric_names().end()) return;
  if (name.starts_with("tgi_batch_forward") && line.find(R"(method="prefill")") == std::string::npos) return;
  const auto value = base::parse_number<double>(rest.substr(0, rest.find_first_of(" \t")));
  if (!value || !std::isfinite(*value) || *value < 0) return;
  double& total = sample.values[std::string(common->second)];
  total = common->second == "kv_usage" ? std::max(total, *value) : total + *value;
}

}  // namespace

run::MetricsSample read_metrics(std::string_view page) {
  run::MetricsSample sample;
  while (!page.empty()) {
    const std::string_view line = page.substr(0, page.find('\n'));
    read_series(base::trimmed(line), sample);
    page.remove_prefix(std::min(line.size() + 1, page.size()));
  }
  return sample;
}

}  // namespace miser::measure
