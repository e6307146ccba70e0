#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/api/service.h"

namespace miser::server {

// Joins the events of one request for each prompt into those of a single request with all their choices.
// It is accepted once all are, and fails as soon as one does. Not thread-safe.
class EventMerger {
 public:
  EventMerger(size_t prompts, int choices_each, api::Sink sink)
      : prompts_(prompts), choices_each_(choices_each), sink_(std::move(sink)) {}

  void add(size_t prompt, api::Event event);
  void fail(api::Failed failed);  // does nothing after the end

 private:
  void on(size_t prompt, api::Accepted accepted);
  void on(size_t prompt, api::Delta delta);
  void on(size_t prompt, const api::Finished& finished);
  void on(size_t prompt, api::Failed failed);

  size_t prompts_;
  int choices_each_;
  api::Sink sink_;
  size_t accepted_ = 0;
  size_t finished_ = 0;
  bool ended_ = false;
  api::Accepted acceptance_;
  std::vector<api::Delta> early_;  // from before the last acceptance
  api::Finished total_;
};

}  // namespace miser::server
