#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/api/step.h"
#include "engine/schedule/kv/prefix_tree.h"

namespace miser::schedule {

class PageLease;

using api::pages_for;

// The ids of the KV cache's pages; the back end owns their bytes. A page is free, held by leases, or cached: in the
// prefix tree with no holder. The back end commits memory as a page is first written, so the page freed last is reused
// first, then fresh ids in ascending order, and only then the page that has been cached longest.
class PagePool {
 public:
  explicit PagePool(std::span<const api::PageGroup> groups, int states = 0, int snapshots = 0);
  explicit PagePool(const api::ExecutorLimits& limits) : PagePool(limits.page_groups, limits.states, limits.snapshots) {
    spare_pages_ = limits.spare_pages;
  }
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int groups() const { return kv_groups_; }  // without kSnapshots
  bool recurrent() const { return states_ > 0; }
  int pages(int group) const { return groups_[group].usable; }
  int available(int group) const { return pages(group) - groups_[group].held; }  // free or cached
  int64_t total_pages() const;
  int64_t used_pages() const;  // held or pinned
  int64_t cached_pages() const;

  // For the start of a step. When the memory runs short, the pool stops growing: pages() falls to those that have been
  // used, and the cached ones are reused. It grows again once there is room.
  void fit_memory();

  // The most pages of a group that a sequence needs at once, if it stores `tokens` positions one step at a time.
  int pages_needed(int group, int tokens) const;

  // The first page of a group that the token at `position` attends to.
  int first_needed(int group, int position) const;
  // For each group, where a prefix's last missing page ends, in pages. A window needs only the last few, so a sequence
  // may be able to go on from the end of `pages` even so.
  using Gaps = std::array<int, api::kMaxPageGroups>;
  bool attends_past(const Gaps& gaps, int pages) const;

  // The most positions that a sequence can store with the pool to itself.
  int capacity() const;

  // Whether another thread holds a page for a moment, to copy it to or from the disk.
  bool has_lent_pages() const { return lent_ > 0; }

  // Whether every page has just the holders that `leases` and pins account for. Slow: for tests.
  bool audit(std::span<const PageLease* const> leases) const;

 private:
  friend class DiskCache;
  friend class PageLease;
  friend class StateLease;
  static constexpr int kNone = static_cast<int>(api::PageId::none);

  struct Page {
    int holders = 0;
    const PrefixTree::Node* node = nullptr;
    int older = kNone;  // the LRU list of cached pages
    int newer = kNone;
  };

  struct Group {
    api::PageGroup shape;
    std::vector<Page> pages;  // those that have ever been used
    std::vector<int> freed;
    int usable = 0;  // never fewer than have been used
    int held = 0;
    int pinned = 0;
    int oldest = kNone;
    int newest = kNone;

    int cached() const { return static_cast<int>(pages.size() - freed.size()) - held; }
    int& link_after(int page) { return page == kNone ? oldest : pages[page].newer; }
    int& link_before(int page) { return page == kNone ? newest : pages[page].older; }
    void unlink(int page);
  };

  api::PageId take(int group);
  void hold(int group, api::PageId id);  // of a page in the tree
  void release(int group, api::PageId id);
  void attach(int group, api::PageId id, const PrefixTree::Node* node);
  void evict(int group, int page);                   // which must be cached
  void free_pages_of(const PrefixTree::Node* node);  // those that are cached

  std::span<const Group> kv_groups() const { return std::span(groups_).first(kv_groups_); }

  std::array<Group, kSnapshots + 1> groups_;
  int kv_groups_;
  int states_;
  std::vector<int> free_states_;  // the next one last
  PrefixTree tree_;
  std::function<int64_t()> spare_pages_;
  int lent_ = 0;
  int growth_until_check_ = 0;  // of the free memory
};

}  // namespace miser::schedule
