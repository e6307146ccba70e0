#include "loop/measure/workload/agent_tools.h"

#include <array>

#include "core/base/json.h"
#include "loop/measure/workload/dice.h"
#include "loop/measure/workload/prose.h"

namespace miser::measure {
namespace {

struct AgentTool {
  const char* name;
  const char* description;
  const char* query;  // describes its one required argument
};

constexpr std::array<AgentTool, 4> kAgentTools = {{
    {"search_files", "Search the company's files and return the passages that match best, with the most recent first.",
     "The words to look for."},
    {"read_page", "Fetch one page of the internal handbook and return its text without pictures or menus.",
     "The title of the page, or a part of it."},
    {"find_order", "Look up a customer's orders, with the state of each payment and delivery.",
     "The name of the customer or of the product."},
    {"list_events", "List the meetings and deadlines in the team's calendar for the coming month.",
     "A subject that the events must mention."},
}};

Json declaration(const AgentTool& tool) {
  const Json properties = {{"query", {{"type", "string"}, {"description", tool.query}}},
                           {"limit", {{"type", "integer"}, {"description", "The most results to return."}}}};
  const Json parameters = {{"type", "object"}, {"properties", properties}, {"required", Json::array({"query"})}};
  return {{"type", "function"},
          {"function", {{"name", tool.name}, {"description", tool.description}, {"parameters", parameters}}}};
}

}  // namespace

const std::string& agent_tools() {
  static const std::string text = [] {
    Json tools = Json::array();
    for (const AgentTool& tool : kAgentTools) tools.push_back(declaration(tool));
    return base::to_text(tools);
  }();
  return text;
}

std::vector<Part> tool_round(int round, uint64_t seed, int result_tokens, const Calibration& calibration) {
  Dice dice(seed);
  const std::string id = fmt::format("call{:05}", round);  // Mistral's templates want nine letters or digits
  const char* name = kAgentTools[dice.below(kAgentTools.size())].name;
  const std::string arguments = fmt::format(R"({{"query": "{}"}})", nouns(dice.next(), 3));
  const Json call = {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
  const Json asking = {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({call})}};

  Part result = prose_part("tool", dice.next(), result_tokens, calibration);
  result.message.json = base::to_text({{"role", "tool"}, {"tool_call_id", id}, {"content", result.message.content}});
  return {{.message = {"assistant", fmt::format("{} {}", name, arguments), base::to_text(asking)},
           .tokens = calibration.per_message + calibration.per_call},
          std::move(result)};
}

}  // namespace miser::measure
