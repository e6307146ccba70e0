#include "serving/policy/response.h"

#include <algorithm>

namespace miser::policy {

Response::Response(int count) : choices(count), bytes(count * sizeof(api::Delta)) {
  for (int index = 0; index < count; ++index) choices[index].choice = index;
}

void Response::add(const api::Delta& delta) {
  const auto& [index, text, scores, finish, reasoning, calls, stop] = delta;  // a new member must be joined too
  MISER_CHECK(index >= 0 && index < std::ssize(choices));
  api::Delta& choice = choices[index];
  choice.text += text;
  choice.scores.insert(choice.scores.end(), scores.begin(), scores.end());
  choice.finish = finish;
  choice.reasoning += reasoning;
  choice.stop = stop;
  api::join_calls(calls, choice.calls);
  for (const api::CallDelta& call : calls) {
    bytes += call.arguments.size() + (call.name.empty() ? 0 : sizeof(call) + call.name.size());
  }
  bytes += text.size() + reasoning.size() + stop.size();
  for (const api::ScoredToken& token : scores) bytes += sizeof(token) + token.top.size() * sizeof(api::TokenScore);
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
  return original;
}

}  // namespace miser::policy
