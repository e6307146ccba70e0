#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/schedule/scheduler.h"

namespace miser::runner {

// Lets several models take turns, a step at a time. Two steps at once would each spin at barriers for threads that the
// other has displaced. The higher tier goes first, and then the model whose patience ran out first.
class Cores {
 public:
  // One model's, for its own thread. Without Cores, every call is free.
  class Share {
   public:
    explicit Share(std::shared_ptr<Cores> cores) : cores_(std::move(cores)) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { rest(); }

    bool shared() const { return cores_ != nullptr; }
    // False if its turn has not come after a moment, so that the caller can look at its requests again.
    bool take(schedule::Urgency urgency);
    void release();  // after a step; it keeps its claim
    void rest();     // it has no work

   private:
    auto rank() const { return std::pair(urgency_.tier, last_step_ + urgency_.patience); }

    std::shared_ptr<Cores> cores_;
    schedule::Urgency urgency_;
    base::TimePoint last_step_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Share*> claims_;
  bool busy_ = false;
};

}  // namespace miser::runner
