#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/run/record.h"
#include "loop/measure/client/call.h"
#include "loop/measure/workload/script.h"

namespace miser::measure {

struct Turn {
  Call call;  // with its salt and its reply's length
  // Has `turn`, `tag`, `excerpt`, the planned tokens, and all of `prompt` but `repeated`, which is PrefixTracker's.
  run::Record record;
  int prompt_tokens = 0;              // planned, or else estimated from the size: for telling what a run will spend
  std::vector<std::string> answers;   // that the file accepts, if it has any
  std::optional<run::Scorer> scorer;  // if the reply is to be scored; the record then has its `task`
};

// One user's turns. Each prompt has the earlier ones and the replies to them.
class Conversation {
 public:
  Conversation(Script script, std::string salt, Calibration calibration);

  int turns() const { return static_cast<int>(script_.steps.size()); }
  bool done() const { return turn_ == turns(); }

  // `reply` is the endpoint's answer to the turn before. Where that is empty, generated text of the planned length
  // stands in, so a conversation can also be walked through without an endpoint.
  Turn next(std::string_view reply = {});

 private:
  void add_reply(std::string_view reply);

  Script script_;
  std::string salt_;
  Calibration calibration_;
  int turn_ = 0;
  std::vector<Part> said_;
};

}  // namespace miser::measure
