#include "serving/policy/response.h"

#include <algorithm>

namespace miser::policy {

Response::Response(int count) : choices(count), bytes(count * sizeof(api::Delta)) {
  for (int index = 0; index < count; ++index) choices[index].choice = index;
}

void Response::add(const api::Delta& delta) {
  MISER_CHECK(delta.choice >= 0 && delta.choice < std::ssize(choices));
  choices[delta.choice].append(delta);
  bytes += delta.bytes();
}

bool Response::complete() const {
  return std::ranges::all_of(choices, [](const api::Delta& choice) { return choice.finish.has_value(); });
}

api::Finished reused(api::Finished original, api::CacheUse use, base::TimePoint received, base::TimePoint joined) {
  const api::Usage usage = original.usage;
  const api::Timeline at = original.timeline;
  original.usage = {.prompt_tokens = usage.prompt_tokens,
                    .cached_tokens = usage.prompt_tokens,
                    .completion_tokens = usage.completion_tokens,
                    .reasoning_tokens = usage.reasoning_tokens};
  original.timeline = {received, joined, std::max(joined, at.scheduled), std::max(joined, at.first_token),
                       std::max(joined, at.last_token)};
  original.cache = use;
  if (auto& remote = original.remote) {
    // What the upstream said of its time and its cost was not this request's.
    if (remote->unknown.is_object()) remote->unknown.erase("usage");
    remote->queue = base::Duration();
    remote->prefill = original.timeline.first_token - original.timeline.scheduled;
  }
  return original;
}

}  // namespace miser::policy
