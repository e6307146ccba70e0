#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/api/event.h"

namespace miser::policy {

// A reply, or as much of it as there is so far. Each choice's deltas are joined into one.
struct Response {
  std::vector<api::Delta> choices;
  api::Finished finished;
  size_t bytes = 0;  // of memory that the choices take

  explicit Response(int count);

  void add(const api::Delta& delta);
  bool complete() const;
};

// How a reply ends for a request that got it from another's computation, from the moment `joined` on. That request
// computed nothing, and none of its time passed before it came.
api::Finished reused(api::Finished original, api::CacheUse use, base::TimePoint received, base::TimePoint joined);

}  // namespace miser::policy
