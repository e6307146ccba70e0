#include "engine/schedule/page_pool.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/check.h"

namespace miser::schedule {
namespace {

constexpr int64_t kUnbounded = std::numeric_limits<int>::max();

int pages_for(int64_t tokens) { return static_cast<int>((tokens + api::kPageTokens - 1) / api::kPageTokens); }

// A window touches the most pages when it starts on a page's last position.
int pages_in_window(int window) { return 1 + pages_for(window - 1); }

}  // namespace

api::PageId PagePool::Group::take() {
  if (freed.empty()) {
    MISER_CHECK(fresh < shape.pages);
    return api::PageId{fresh++};
  }
  const api::PageId page = freed.back();
  freed.pop_back();
  return page;
}

PagePool::PagePool(std::span<const api::PageGroup> groups) {
  MISER_CHECK(!groups.empty() && groups.size() <= api::kMaxPageGroups);
  for (const api::PageGroup& shape : groups) {
    Group& group = groups_.emplace_back();
    group.shape = shape;
    group.freed.reserve(shape.pages);
  }
}

int64_t PagePool::total_pages() const {
  int64_t total = 0;
  for (const Group& group : groups_) total += group.shape.pages;
  return total;
}

int64_t PagePool::used_pages() const {
  int64_t used = 0;
  for (const Group& group : groups_) used += group.shape.pages - group.available();
  return used;
}

int PagePool::pages_needed(int group, int tokens) const {
  const int window = groups_[group].shape.window;
  return window == 0 ? pages_for(tokens) : std::min(pages_for(tokens), pages_in_window(window));
}

int PagePool::capacity() const {
  int64_t tokens = kUnbounded;
  for (const Group& group : groups_) {
    const bool slides = group.shape.window > 0 && group.shape.pages >= pages_in_window(group.shape.window);
    if (!slides) tokens = std::min(tokens, int64_t{group.shape.pages} * api::kPageTokens);
  }
  return static_cast<int>(tokens);
}

bool PagePool::audit(std::span<const PageLease* const> leases) const {
  for (int index = 0; index < groups(); ++index) {
    const Group& group = groups_[index];
    std::vector<api::PageId> seen = group.freed;
    for (const PageLease* lease : leases) {
      const auto table = lease->table(index);
      std::remove_copy(table.begin(), table.end(), std::back_inserter(seen), api::PageId::none);
    }
    std::sort(seen.begin(), seen.end());
    if (std::ssize(seen) != group.fresh || group.fresh > group.shape.pages) return false;
    for (int id = 0; id < group.fresh; ++id) {
      if (seen[id] != api::PageId{id}) return false;
    }
  }
  return true;
}

PageLease::PageLease(PagePool& pool, int max_tokens) : pool_(&pool) {
  for (int group = 0; group < pool.groups(); ++group) tables_[group].pages.reserve(pages_for(max_tokens));
}

PageLease::PageLease(PageLease&& other) noexcept
    : pool_(std::exchange(other.pool_, nullptr)), tables_(std::exchange(other.tables_, {})) {}

PageLease& PageLease::operator=(PageLease&& other) noexcept {
  PageLease taken(std::move(other));
  std::swap(pool_, taken.pool_);
  std::swap(tables_, taken.tables_);
  return *this;
}

PageLease::~PageLease() {
  if (pool_ == nullptr) return;
  for (int group = 0; group < pool_->groups(); ++group) {
    // Backwards, so that the next sequence gets them in the same order and reads memory forwards.
    const Table& table = tables_[group];
    std::vector<api::PageId>& freed = pool_->groups_[group].freed;
    freed.insert(freed.end(), table.pages.rbegin(), table.pages.rend() - table.first_held);
  }
}

int PageLease::reach() const {
  int64_t tokens = kUnbounded;
  for (int group = 0; group < pool_->groups(); ++group) {
    const int64_t pages = std::ssize(tables_[group].pages) + pool_->groups_[group].available();
    tokens = std::min(tokens, pages * api::kPageTokens);
  }
  return static_cast<int>(tokens);
}

void PageLease::cover(int tokens) {
  for (int group = 0; group < pool_->groups(); ++group) {
    std::vector<api::PageId>& pages = tables_[group].pages;
    while (std::ssize(pages) < pages_for(tokens)) pages.push_back(pool_->groups_[group].take());
  }
}

void PageLease::slide_to(int position) {
  for (int index = 0; index < pool_->groups(); ++index) {
    PagePool::Group& group = pool_->groups_[index];
    if (group.shape.window == 0) continue;
    Table& table = tables_[index];
    const int first_needed = (position + 1 - group.shape.window) / api::kPageTokens;
    for (; table.first_held < first_needed; ++table.first_held) {
      group.freed.push_back(std::exchange(table.pages[table.first_held], api::PageId::none));
    }
  }
}

}  // namespace miser::schedule
