#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "serving/upstream/worker.h"

namespace miser::upstream {

struct Member {
  std::shared_ptr<Worker> worker;
  std::string model;  // as it knows it
};

// The workers that answer under one name, and the choice among them. Only load() is for other threads than the loop's.
class Pool {
 public:
  struct Demand {
    const PromptPrint& prompt;
    std::span<const std::string> regions;  // empty for all
    std::span<const std::shared_ptr<Worker>> tried;
  };

  struct Choice {
    Member member;
    int64_t own_bytes = 0;  // of the prompt, that the worker lacks
    Work work;
    base::Seconds predicted{};
  };

  explicit Pool(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  const std::vector<Member>& members() const { return members_; }
  void set_members(std::vector<Member> members);

  // A worker that has been tried, is down or has asked for a pause comes only after all others. Nothing if the
  // candidates are all at their limits; an error if there is none.
  Result<std::optional<Choice>> choose(const Demand& demand, Balance balance, base::TimePoint now) const;

  void learn(const Choice& choice, base::Duration first_token, base::TimePoint now);
  bool trained() const { return model_.trained(); }
  std::optional<base::Duration> late_after() const { return lateness_.threshold(); }

  api::Load load() const;

  Budget retry_budget;
  Budget hedge_budget;
  std::atomic<int> running = 0;
  std::atomic<int> waiting = 0;
  std::atomic<int64_t> retries = 0;
  std::atomic<int64_t> hedges = 0;

 private:
  Choice weigh(const Member& member, const PromptPrint& prompt, base::TimePoint now) const;
  Error no_candidate(const Demand& demand, base::TimePoint now) const;

  const std::string name_;
  mutable std::mutex mutex_;  // for writing the members, and for other threads' reading
  std::vector<Member> members_;
  FirstTokenModel model_;
  Lateness lateness_;
};

}  // namespace miser::upstream
