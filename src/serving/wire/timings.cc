#include "serving/wire/timings.h"

#include "serving/wire/cache_fields.h"

namespace miser::wire {

std::string timings_text(const api::Finished& finished, base::TimePoint end) {
  using std::chrono::microseconds;
  const auto& [usage, timeline, cache, context, warnings] = finished;
  const base::TimePoint start = timeline.received;
  const auto at = [start](base::TimePoint moment) { return std::chrono::round<microseconds>(moment - start); };
  const auto ms = [&at](base::TimePoint from, base::TimePoint to) { return base::to_ms(at(to) - at(from)); };
  const std::string reuse =
      cache == api::CacheUse::off ? "" : fmt::format(R"(,"response_cache":"{}")", cache_use_name(cache));
  return fmt::format(
      R"({{"cache_n":{},"prompt_n":{},"prompt_ms":{:.3f},"predicted_n":{},"predicted_ms":{:.3f},"tokenize_ms":{:.3f},)"
      R"("queue_ms":{:.3f},"post_ms":{:.3f},"ttft_ms":{:.3f},"total_ms":{:.3f},"draft_n":{},"draft_n_accepted":{}{}}})",
      usage.cached_tokens, usage.prompt_tokens - usage.cached_tokens, ms(timeline.scheduled, timeline.first_token),
      usage.completion_tokens, ms(timeline.first_token, timeline.last_token), ms(start, timeline.tokenized),
      ms(timeline.tokenized, timeline.scheduled), ms(timeline.last_token, end), ms(start, timeline.first_token),
      ms(start, end), usage.drafts.tried, usage.drafts.accepted, reuse);
}

}  // namespace miser::wire
