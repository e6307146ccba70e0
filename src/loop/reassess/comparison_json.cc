#include "core/run/accuracy_json.h"
#include "core/run/summary_json.h"
#include "loop/reassess/comparison.h"

namespace miser::reassess {
namespace {

Json checks_json(const std::vector<Check>& checks) {
  constexpr std::array<std::string_view, 4> kUnits = {"ms", "share", "money", "score"};
  Json list = Json::array();
  for (const Check& check : checks) {
    list.push_back({{"metric", check.metric},
                    {"statistic", check.statistic},
                    {"unit", kUnits[static_cast<size_t>(check.unit)]},
                    {"before", check.before},
                    {"after", check.after},
                    {"relative", run::or_null(check.relative())},
                    {"p_value", check.p_value},
                    {"direction", name(check.direction)},
                    {"inferred", check.inferred},
                    {"tag", run::or_null(check.tag)},
                    {"interval", check.interval ? run::to_json(*check.interval) : Json()},
                    {"text", check.text()}});
  }
  return list;
}

}  // namespace

Json to_json(const Comparison& comparison) {
  Json dominant;
  if (comparison.dominant) {
    dominant = {{"cause", isolate::name(comparison.dominant->cause)},
                {"direction", name(comparison.dominant->direction)}};
  }
  return {{"verdict", name(comparison.verdict)},
          {"target_met", run::or_null(comparison.target_met)},
          {"changes", checks_json(comparison.changes())},
          {"headline", comparison.headline},
          {"dominant", dominant},
          {"next", isolate::name(comparison.next)},
          {"findings", comparison.findings},
          {"warnings", comparison.warnings},
          {"paired", comparison.paired},
          {"checks", checks_json(comparison.checks)},
          {"before", run::to_json(comparison.before)},
          {"after", run::to_json(comparison.after)}};
}

}  // namespace miser::reassess
