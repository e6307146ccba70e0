#include "loop/measure/workload/prefix_tracker.h"

#include <utility>

#include "loop/measure/workload/dice.h"
#include "loop/measure/workload/prompt_shape.h"

namespace miser::measure {

PrefixTracker::PrefixTracker(size_t blocks) : seen_(blocks) {}

bool PrefixTracker::remember(uint64_t prefix) { return std::exchange(seen_[prefix % seen_.size()], prefix) == prefix; }

int64_t PrefixTracker::add(const Call& call) {
  // A digest covers all the text before it, so the last one found counts even if earlier ones were forgotten.
  uint64_t prefix = mixed(0, call.salt);
  int64_t read = 0;
  int64_t repeated = 0;
  const auto take = [&](std::string_view text) {
    for (size_t at = 0; at < text.size(); at += kBlockBytes) {
      const std::string_view block = text.substr(at, kBlockBytes);
      prefix = mixed(prefix, block);
      read += static_cast<int64_t>(block.size());
      if (remember(prefix)) repeated = read;
    }
  };

  // Most chat templates put the tools after the system text.
  std::string_view tools = call.tools;
  for (const Message& message : call.messages) {
    if (!is_system(message)) take(std::exchange(tools, {}));
    prefix = mixed(prefix, message.role);
    take(message.content);
    prefix = mixed(prefix, message.json);
  }
  take(tools);
  if (call.messages.empty()) take(call.text);
  return repeated;
}

}  // namespace miser::measure
