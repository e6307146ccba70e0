#pragma once

#include <map>
#include <vector>

#include "loop/isolate/parts.h"
#include "loop/isolate/timeline.h"

namespace miser::isolate {

inline constexpr int kLeastBuffer = 3;  // chunks at once; fewer may be a server's accepted drafts

// How many chunks arrived at once, starting with this one.
size_t lump_at(const run::Record& record, size_t chunk);

// The time of an ordinary step, and what the gaps in a stream were spent on.
class Pace {
 public:
  // Both must outlive it.
  Pace(const run::Run& run, const Timeline& timeline);

  // With so many streams, or the nearest number that was seen. Empty if no reply came in pieces.
  run::Ms step(int streams) const;

  // The mean size of a lump, if lumps are the rule and too large to be a server's accepted drafts.
  std::optional<double> buffer() const { return buffer_; }

  // One for each chunk but the first.
  std::vector<Parts> gaps(const run::Record& record) const;

 private:
  const run::Run& run_;
  const Timeline& timeline_;
  std::map<int, double> steps_;  // by the number of streams
  std::optional<double> buffer_;
};

}  // namespace miser::isolate
