#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "loop/measure/client/call.h"

namespace miser::measure {

// Finds run::PromptShape::repeated. One serves a whole run, and sees the calls in the order they are sent.
class PrefixTracker {
 public:
  static constexpr size_t kBlockBytes = 64;
  static constexpr size_t kDefaultBlocks = size_t{1} << 20;

  // It remembers about `blocks` blocks of text, in 8 bytes each, and forgets those that were not seen lately.
  explicit PrefixTracker(size_t blocks = kDefaultBlocks);

  // The bytes of text at the start of the call that an earlier call with the same salt also began with, rounded down to
  // a block or to a message's end. Takes time in proportion to the text.
  int64_t add(const Call& call);

 private:
  bool remember(uint64_t prefix);

  std::vector<uint64_t> seen_;
};

}  // namespace miser::measure
