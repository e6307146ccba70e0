#pragma once

#include <string>
#include <vector>

#include "loop/measure/workload/workload.h"

// For tests: walking through a workload without an endpoint.
namespace miser::measure::test_turns {

inline std::vector<Turn> turns_of(const Workload& workload, int64_t conversations, Stream stream = {}) {
  std::vector<Turn> turns;
  for (int64_t index = 0; index < conversations; ++index) {
    for (Conversation talk = workload.conversation(stream, index); !talk.done();) turns.push_back(talk.next());
  }
  return turns;
}

inline std::string text_of(const Call& call) {
  std::string text;
  for (const Message& message : call.messages) text += message.content;
  return text;
}

inline std::vector<std::string> texts_of(const Workload& workload, int64_t conversations, Stream stream = {}) {
  std::vector<std::string> texts;
  for (const Turn& turn : turns_of(workload, conversations, stream)) texts.push_back(text_of(turn.call));
  return texts;
}

}  // namespace miser::measure::test_turns
