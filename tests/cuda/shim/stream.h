#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "calls.h"

struct ShimGraph {
  std::vector<std::function<void()>> work;
};

// Work is done only when the host waits for it, so a result that is read too early is wrong.
struct ShimStream {
  ShimGraph pending;
  std::optional<ShimGraph> capturing;

  void add(std::function<void()> work) { (capturing ? *capturing : pending).work.push_back(std::move(work)); }
};

namespace miser::shim {

inline std::mutex mutex;

// Counts an API call, and says whether it is the one to fail.
inline bool fails(std::string_view name) {
  ++calls.counts[name];
  if (!calls.until_failure || (*calls.until_failure)-- > 0) return false;
  calls.until_failure.reset();
  return true;
}

template <class Thing, class... Arguments>
Thing* create(const Arguments&... arguments) {
  ++live_handles;
  return new Thing(arguments...);
}

template <class Thing>
void release(Thing* thing) {
  const std::scoped_lock lock(mutex);
  --live_handles;
  delete thing;
}

}  // namespace miser::shim

#define MISER_SHIM_CALL(error)                       \
  const std::scoped_lock lock(::miser::shim::mutex); \
  if (::miser::shim::fails(__func__)) return error
