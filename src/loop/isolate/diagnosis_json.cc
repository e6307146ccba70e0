#include "core/run/summary_json.h"
#include "loop/isolate/diagnosis.h"

namespace miser::isolate {
namespace {

using base::text_or_null;
using run::or_null;

Json share_json(const Share& share) {
  return {{"cause", name(share.cause)}, {"share", share.share}, {"ms", or_null(share.ms)}};
}

Json prompt_json(const PromptSplit& prompt) {
  return {{"system", prompt.system},         {"history", prompt.history},   {"documents", prompt.documents},
          {"tools", prompt.tools},           {"question", prompt.question}, {"repeated", prompt.repeated},
          {"cached", or_null(prompt.cached)}};
}

}  // namespace

Json to_json(const Diagnosis& diagnosis) {
  Json shares = Json::array();
  for (const Share& share : diagnosis.shares) shares.push_back(share_json(share));
  Json actions = Json::array();
  for (const Action& action : diagnosis.actions) {
    actions.push_back({{"lever", action.lever},
                       {"advice", action.advice},
                       {"setting", text_or_null(action.setting)},
                       {"gain_ms", or_null(action.gain_ms)}});
  }
  const bool named = diagnosis.cause != Cause::none;
  return {{"cause", name(diagnosis.cause)},
          {"share", named ? Json(diagnosis.shares[0].share) : Json()},
          {"headline", diagnosis.headline},
          {"target_met", or_null(diagnosis.target_met)},
          {"phase", diagnosis.phase},
          {"limit", diagnosis.limit},
          {"measured", or_null(diagnosis.measured)},
          {"allowed", diagnosis.allowed},
          {"runner_up", named && diagnosis.runner_up() ? share_json(*diagnosis.runner_up()) : Json()},
          {"shares", shares},
          {"evidence", diagnosis.evidence},
          {"actions", actions},
          {"prompt_tokens", diagnosis.prompt ? prompt_json(*diagnosis.prompt) : Json()},
          {"inferred", diagnosis.inferred},
          {"doubts", diagnosis.doubts},
          {"next_run", text_or_null(diagnosis.next_run)}};
}

}  // namespace miser::isolate
