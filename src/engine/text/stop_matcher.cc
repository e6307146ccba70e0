#include "engine/text/stop_matcher.h"

#include <utility>

#include "core/base/check.h"

namespace miser::text {

StopMatcher::StopMatcher(std::string stop) : stop_(std::move(stop)), borders_(stop_.size() + 1) {
  MISER_CHECK(!stop_.empty());
  // The borders are what the matcher itself finds in the string without its first byte.
  for (size_t i = 1; i < stop_.size(); ++i) {
    advance(stop_[i]);
    borders_[i + 1] = matched_;
  }
  matched_ = 0;
}

bool StopMatcher::advance(char byte) {
  while (matched_ > 0 && (matched_ == stop_.size() || stop_[matched_] != byte)) matched_ = borders_[matched_];
  if (stop_[matched_] == byte) ++matched_;
  return matched_ == stop_.size();
}

}  // namespace miser::text
