#include "engine/schedule/running_set.h"

#include <algorithm>
#include <utility>

#include "core/base/check.h"

namespace miser::schedule {
namespace {

// A protected sequence has at most one part in this many of the slots and of the pages.
constexpr int kPartsForProtection = 4;

auto importance(const Sequence* sequence) { return std::pair(sequence->job().tier, sequence->id()); }

}  // namespace

RunningSet::RunningSet(const api::ExecutorLimits& limits, const Options& options)
    : pool_(limits),
      // Every running sequence must be able to have a row and an output in every step.
      max_running_(std::min({options.max_sequences, limits.step_tokens, limits.step_outputs,
                             limits.states > 0 ? limits.states : options.max_sequences})),
      reserved_(options.reserved),
      keys_(options.tenants),
      quota_(max_running_ + options.max_queue, options) {
  MISER_CHECK(max_running_ > 0 && reserved_ >= 0 && reserved_ < 1);
  running_.reserve(max_running_);
}

bool RunningSet::open(SequenceGroup& group) {
  const Job& job = group.job();
  if (job.tenant != Job::kOwn) {
    // With one key there are no shares to keep, whichever tenants the jobs name.
    const bool has_room = keys_ > 1 ? quota_.has_room(job.tier, job.tenant) : quota_.has_room(job.tier, std::nullopt);
    if (!job.further_choice && !has_room) return false;
    quota_.take(job.tenant);
  }
  ++open_by_tier_[static_cast<size_t>(job.tier)];
  group.tenant_open = &(tenants_[job.tenant].open += group.size());
  return true;
}

void RunningSet::close(SequenceGroup& group) {
  for (Sequence& sequence : group.sequences) {
    if (sequence.running()) stop(sequence);
  }
  const Job& job = group.job();
  if (job.tenant != Job::kOwn) quota_.give_back(job.tenant);
  --open_by_tier_[static_cast<size_t>(job.tier)];
  if ((tenants_[job.tenant].open -= group.size()) == 0) tenants_.erase(job.tenant);
}

int RunningSet::cached_tokens(const Job& job, std::span<const api::TokenId> tokens) {
  PageLease lease(pool_, static_cast<int>(tokens.size()), job.scope, job.embeddings);
  return lease.adopt(tokens, 0, PageLease::Reuse::tokens);
}

// Each sequence claims pages for all its tokens and for a page's worth of tokens to come. Claims never shrink, so a
// preempted sequence stays out until another has ended, and the pool does not thrash.
int RunningSet::pages_claimed(const Sequence& sequence, const PageLease& lease, int group) const {
  const int tokens = std::min(sequence.num_tokens() + api::kPageTokens, sequence.max_length() - 1);
  return std::max(0, pool_.pages_needed(group, tokens) - lease.held(group));
}

int RunningSet::free_slots(api::Tier tier) const {
  const int kept = tier == api::Tier::priority ? 0 : reserve_of(max_running_) - running_of(api::Tier::priority);
  return max_running_ - static_cast<int>(running_.size()) - std::max(0, kept);
}

int RunningSet::free_pages(api::Tier tier, int group) const {
  int free = pool_.available(group);
  // A lone sequence may use the reserve too, or a prompt that fits the context could wait for ever.
  int kept = tier == api::Tier::priority || running_.empty() ? 0 : reserve_of(pool_.pages(group));
  for (const Sequence* sequence : running_) {
    const int claimed = pages_claimed(*sequence, sequence->lease(), group);
    free -= claimed;
    if (sequence->job().tier == api::Tier::priority) kept -= claimed + sequence->lease().held(group);
  }
  return free - std::max(0, kept);
}

std::optional<std::pair<PageLease, int>> RunningSet::lease_for(const Sequence& sequence) {
  const Job& job = sequence.job();
  if (free_slots(job.tier) <= 0) return std::nullopt;
  // Copying a page takes one more for a step.
  for (const PageLease::Reuse reuse : {PageLease::Reuse::tokens, PageLease::Reuse::pages}) {
    PageLease lease(pool_, sequence.max_length(), job.scope, job.embeddings);
    const int computed = lease.adopt(sequence.cacheable(), 0, reuse);
    bool fits = true;
    for (int group = 0; group < pool_.groups(); ++group)
      fits = fits && pages_claimed(sequence, lease, group) <= free_pages(job.tier, group);
    if (fits) return std::pair(std::move(lease), computed);
    if (computed % api::kPageTokens == 0) break;
  }
  return std::nullopt;
}

bool RunningSet::start(Sequence& sequence) {
  auto lease = lease_for(sequence);
  if (!lease) return false;
  sequence.start(std::move(lease->first), lease->second);
  running_.insert(std::ranges::upper_bound(running_, importance(&sequence), {}, importance), &sequence);
  ++running_by_tier_[static_cast<size_t>(sequence.job().tier)];
  ++tenants_[sequence.job().tenant].running;
  return true;
}

void RunningSet::stop(Sequence& sequence) {
  if (on_stop_) on_stop_(sequence);
  sequence.stop();
  if (protected_ == &sequence) protected_ = nullptr;
  std::erase(running_, &sequence);
  --running_by_tier_[static_cast<size_t>(sequence.job().tier)];
  --tenants_[sequence.job().tenant].running;
}

void RunningSet::protect(const Sequence& sequence) {
  bool is_small = max_running_ >= kPartsForProtection;
  for (int group = 0; group < pool_.groups(); ++group) {
    if (kPartsForProtection * pool_.pages_needed(group, sequence.num_tokens()) > pool_.pages(group)) is_small = false;
  }
  protected_ = is_small ? &sequence : nullptr;
}

Sequence* RunningSet::victim_for(const Sequence& sequence) const {
  if (running_.empty()) return nullptr;
  const api::Tier tier = sequence.job().tier;

  // `flex` gives way to every other tier.
  const bool spares_last = running_.back() == protected_ && running_.size() > 1;
  Sequence* const last = running_.end()[spares_last ? -2 : -1];
  if (last->flex() && !sequence.flex()) return last;

  // `priority` takes back its reserve, which replies may have grown into.
  const bool is_owed = tier == api::Tier::priority && running_of(tier) < reserve_of(max_running_);
  if (is_owed && running_.back()->job().tier != tier) return running_.back();

  // A tenant that runs over twice as many sequences as this one's gives up its youngest.
  if (tenants_.size() == 1) return nullptr;
  const int too_many = 2 * tenants_.at(sequence.job().tenant).running + 2;
  const auto found = std::find_if(running_.rbegin(), running_.rend(), [&](const Sequence* other) {
    return other != protected_ && other->job().tier >= tier && tenants_.at(other->job().tenant).running >= too_many;
  });
  return found == running_.rend() ? oversized_victim_for(sequence) : *found;
}

// A tenant with nothing running does not wait for one sequence of another's that has the only slot, or most pages.
Sequence* RunningSet::oversized_victim_for(const Sequence& sequence) const {
  const Job& job = sequence.job();
  if (tenants_.at(job.tenant).running > 0 || sequence.group().started()) return nullptr;
  const auto found = std::ranges::find_if(running_, [&](const Sequence* other) {
    const bool has_most_pages = pool_.groups() > 0 && 2 * pool_.pages_needed(0, other->num_tokens()) > pool_.pages(0);
    const bool matters_less = other->job().tier > job.tier ||
                              (other->job().tier == job.tier && other->num_tokens() > 2 * sequence.num_tokens());
    return (max_running_ == 1 || has_most_pages) && matters_less && other->num_computed() >= other->protected_until;
  });
  return found == running_.end() ? nullptr : *found;
}

}  // namespace miser::schedule
