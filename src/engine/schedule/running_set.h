#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/schedule/fairness.h"
#include "engine/schedule/kv/page_pool.h"
#include "engine/schedule/sequence.h"

namespace miser::schedule {

// Hands out what is scarce: places in the queue to open jobs, and slots and KV pages to running sequences. It also
// says which running sequence to preempt when another finds no room.
class RunningSet {
 public:
  RunningSet(const api::ExecutorLimits& limits, const Options& options);

  int max_running() const { return max_running_; }
  const PagePool& pool() const { return pool_; }
  PagePool& pool() { return pool_; }
  void on_stop(std::function<void(const Sequence&)> call) { on_stop_ = std::move(call); }
  void fit_memory() { pool_.fit_memory(); }

  // The most important first: by tier, and then by age.
  std::span<Sequence* const> sequences() const { return running_; }
  int running_of(api::Tier tier) const { return running_by_tier_[static_cast<size_t>(tier)]; }
  bool has_open(api::Tier tier) const { return open_by_tier_[static_cast<size_t>(tier)] > 0; }

  // False if the queue has no place for it.
  bool open(SequenceGroup& group);
  void close(SequenceGroup& group);

  // How many of a job's tokens the prefix cache has now.
  int cached_tokens(const Job& job, std::span<const api::TokenId> tokens);

  // Gives it a slot and the pages of its longest cached prefix. False unless there are pages for all of its tokens.
  bool start(Sequence& sequence);
  bool has_room_for(const Sequence& sequence) { return lease_for(sequence).has_value(); }
  void stop(Sequence& sequence);

  // The running sequence to preempt if this one finds no room, or nullptr if it has to wait.
  Sequence* victim_for(const Sequence& sequence) const;

  // Exempts one `flex` sequence from preemption by other tiers, unless it takes a large part of the slots or pages.
  void protect(const Sequence& sequence);

  // What a job of this tier could take now.
  int free_slots(api::Tier tier) const;
  int free_pages(api::Tier tier, int group) const;

 private:
  struct Tenant {
    int open = 0;  // sequences, counting every input of a job that pools
    int running = 0;
  };

  // A lease, and the number of positions that it holds already.
  std::optional<std::pair<PageLease, int>> lease_for(const Sequence& sequence);
  int pages_claimed(const Sequence& sequence, const PageLease& lease, int group) const;
  int reserve_of(int total) const { return static_cast<int>(reserved_ * total); }
  Sequence* oversized_victim_for(const Sequence& sequence) const;

  PagePool pool_;
  int max_running_;
  double reserved_;
  api::TenantCount keys_;
  QueueQuota quota_;

  std::function<void(const Sequence&)> on_stop_;
  const Sequence* protected_ = nullptr;
  std::vector<Sequence*> running_;
  std::array<int, 3> open_by_tier_{};
  std::array<int, 3> running_by_tier_{};
  std::unordered_map<int, Tenant> tenants_;  // with open jobs
};

}  // namespace miser::schedule
