#pragma once

#include <cstdint>
#include <string_view>

#include "loop/measure/workload/options.h"

// Random numbers and digests that are the same with every compiler and library, as repeating a run needs.
namespace miser::measure {

// SplitMix64. It costs nothing to seed, and each piece of text has its own.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}

  uint64_t next() {
    uint64_t value = state_ += 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
  }

  // `count` is at most 2^32.
  uint64_t below(uint64_t count) { return ((next() >> 32) * count) >> 32; }
  int within(Range range) { return range.low + static_cast<int>(below(range.high - range.low + 1)); }

 private:
  uint64_t state_;
};

uint64_t mixed(uint64_t digest, std::string_view text);
inline uint64_t mixed(uint64_t digest, uint64_t number) { return Dice(Dice(digest).next() ^ number).next(); }

}  // namespace miser::measure
