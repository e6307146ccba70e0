#pragma once

#include "core/base/json.h"
#include "loop/tune/sim/replies.h"

// The forms in which a Journal keeps things. Only the version of miser that wrote them reads them.
namespace miser::schedule {

inline void to_json(Json& json, const TimedStep& step) {
  json = {step.shape.rows, step.shape.outputs, step.shape.attended, step.shape.context, step.time.count()};
}

inline void from_json(const Json& json, TimedStep& step) {
  step = {{json.at(0), json.at(1), json.at(2), json.at(3)}, Seconds(json.at(4).get<double>())};
}

}  // namespace miser::schedule

namespace miser::tune {

inline void to_json(Json& json, const Heard& heard) {
  json = {heard.conversation, heard.turn, heard.text, heard.tokens, heard.stopped};
}

inline void from_json(const Json& json, Heard& heard) {
  heard = {json.at(0), json.at(1), json.at(2), json.at(3), json.at(4)};
}

}  // namespace miser::tune
