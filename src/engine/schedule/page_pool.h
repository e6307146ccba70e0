#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/api/step.h"

namespace miser::schedule {

class PageLease;

// The ids of the KV cache's pages; the back end owns their bytes. It commits memory as a page is first written, so
// the page freed last is reused first, and fresh ids go out in ascending order.
class PagePool {
 public:
  explicit PagePool(std::span<const api::PageGroup> groups);
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int groups() const { return static_cast<int>(groups_.size()); }
  int pages(int group) const { return groups_[group].shape.pages; }
  int64_t total_pages() const;
  int64_t used_pages() const;

  // The most pages of a group that a sequence needs at once, if it stores `tokens` positions one step at a time.
  int pages_needed(int group, int tokens) const;

  // The most positions that a sequence can store with the pool to itself.
  int capacity() const;

  // Whether every page is either free or in exactly one of `leases`. Slow: for tests.
  bool audit(std::span<const PageLease* const> leases) const;

 private:
  friend class PageLease;

  struct Group {
    api::PageGroup shape;
    int fresh = 0;  // the ids from here on have never been used
    std::vector<api::PageId> freed;

    int available() const { return shape.pages - fresh + static_cast<int>(freed.size()); }
    api::PageId take();
  };

  std::vector<Group> groups_;
};

// One sequence's pages, with a page table for each group. They go back to the pool with the lease.
class PageLease {
 public:
  PageLease() = default;
  // Sizes the tables for `max_tokens` positions, so that nothing after this allocates. Takes no pages yet.
  PageLease(PagePool& pool, int max_tokens);
  PageLease(PageLease&& other) noexcept;
  PageLease& operator=(PageLease&& other) noexcept;
  ~PageLease();

  // The most positions that cover() could be asked for now.
  int reach() const;

  // Takes pages for the first `tokens` positions, which must be within reach().
  void cover(int tokens);

  // Frees the pages that no token from `position` on attends to.
  void slide_to(int position);

  std::span<const api::PageId> table(int group) const { return tables_[group].pages; }

 private:
  struct Table {
    std::vector<api::PageId> pages;
    int first_held = 0;  // the entries before it are `none`
  };

  PagePool* pool_ = nullptr;
  std::array<Table, api::kMaxPageGroups> tables_;
};

}  // namespace miser::schedule
