#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace miser::text {

// Follows a stream of bytes for one string, in constant amortised time a byte (Knuth, Morris and Pratt).
class StopMatcher {
 public:
  explicit StopMatcher(std::string stop);  // not empty

  // True if the stream now ends with the whole string.
  bool advance(char byte);

  // The length of the longest start of the string with which the stream ends.
  size_t matched() const { return matched_; }

 private:
  std::string stop_;
  std::vector<size_t> borders_;  // [n]: the longest proper prefix of the first n bytes that is also their suffix
  size_t matched_ = 0;
};

}  // namespace miser::text
