#pragma once

#include <cstdint>

namespace miser::text::grammar {

// What compiling one request's grammar may cost, in steps of roughly 100 ns. Counting steps, and not time, gives the
// same verdict on every machine.
class Work {
 public:
  static constexpr int64_t kSteps = 5'000'000;

  explicit Work(int64_t steps = kSteps) : left_(steps) {}

  bool spend(int64_t steps) { return (left_ -= steps) >= 0; }  // false once it is used up
  bool used_up() const { return left_ < 0; }
  int64_t left() const { return left_; }

 private:
  int64_t left_;
};

}  // namespace miser::text::grammar
