#include "engine/schedule/kv/page_pool.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/check.h"
#include "engine/schedule/kv/page_lease.h"

namespace miser::schedule {
namespace {

// Free memory is checked after so many fresh pages, or steps with a shrunken pool, and after each fresh snapshot.
constexpr int kGrowthPerCheck = 32;

// A window touches the most pages when it starts on a page's last position.
int pages_in_window(int window) { return 1 + pages_for(window - 1); }

}  // namespace

PagePool::PagePool(std::span<const api::PageGroup> groups, int states, int snapshots)
    : kv_groups_(static_cast<int>(groups.size())), states_(states) {
  MISER_CHECK(groups.size() <= api::kMaxPageGroups);
  for (int index = 0; index < kv_groups_; ++index) groups_[index].shape = groups[index];
  groups_[kSnapshots].shape.pages = snapshots;
  for (Group& group : groups_) {
    group.usable = group.shape.pages;
    group.pages.reserve(group.shape.pages);
    group.freed.reserve(group.shape.pages);
  }
  while (states > 0) free_states_.push_back(--states);
}

void PagePool::Group::unlink(int page) {
  const auto [holders, node, older, newer] = pages[page];
  link_after(older) = newer;
  link_before(newer) = older;
}

void PagePool::evict(int index, int page) {
  groups_[index].unlink(page);
  const PrefixTree::Node* const node = std::exchange(groups_[index].pages[page].node, nullptr);
  node->pages[index] = api::PageId::none;
  tree_.release(node);
}

void PagePool::free_pages_of(const PrefixTree::Node* node) {
  const auto pages = node->pages;  // the node goes with its last one
  for (int index = 0; index <= kSnapshots; ++index) {
    const auto page = static_cast<int>(pages[index]);
    if (page == kNone || groups_[index].pages[page].holders > 0) continue;
    evict(index, page);
    groups_[index].freed.push_back(page);
  }
}

api::PageId PagePool::take(int index) {
  MISER_CHECK(available(index) > 0);
  Group& group = groups_[index];
  int page = group.oldest;
  if (!group.freed.empty()) {
    page = group.freed.back();
    group.freed.pop_back();
  } else if (std::ssize(group.pages) < group.usable) {
    growth_until_check_ -= index == kSnapshots ? kGrowthPerCheck : 1;
    page = static_cast<int>(group.pages.size());
    group.pages.emplace_back();
  } else {
    evict(index, page);
  }
  group.pages[page] = {.holders = 1};
  ++group.held;
  return api::PageId{page};
}

void PagePool::hold(int index, api::PageId id) {
  Group& group = groups_[index];
  if (group.pages[static_cast<int>(id)].holders++ > 0) return;
  group.unlink(static_cast<int>(id));
  ++group.held;
}

void PagePool::release(int index, api::PageId id) {
  Group& group = groups_[index];
  const int number = static_cast<int>(id);
  Page& page = group.pages[number];
  if (--page.holders > 0) return;
  --group.held;
  if (page.node == nullptr) return group.freed.push_back(number);
  page.older = std::exchange(group.newest, number);
  page.newer = kNone;
  group.link_after(page.older) = number;
}

void PagePool::attach(int group, api::PageId id, const PrefixTree::Node* node) {
  node->pages[group] = id;
  PrefixTree::hold(node);
  groups_[group].pages[static_cast<int>(id)].node = node;
  if (!node->pinned()) return;
  hold(group, id);
  ++groups_[group].pinned;
}

void PagePool::fit_memory() {
  if (!spare_pages_) return;
  const auto is_shrunken = [](const Group& group) { return group.usable < group.shape.pages; };
  if (std::ranges::any_of(groups_, is_shrunken)) --growth_until_check_;
  if (growth_until_check_ > 0) return;
  growth_until_check_ = kGrowthPerCheck;
  const int64_t spare = std::max<int64_t>(spare_pages_(), 0);
  for (Group& group : groups_) {
    const int least = group.pinned + (&group == &groups_[kSnapshots] ? 1 : group.shape.least_pages);
    group.usable = static_cast<int>(
        std::min<int64_t>(std::max<int64_t>(std::ssize(group.pages) + spare, least), group.shape.pages));
  }
}

int64_t PagePool::total_pages() const {
  int64_t total = 0;
  for (const Group& group : kv_groups()) total += group.usable;
  return total;
}

int64_t PagePool::used_pages() const {
  int64_t used = 0;
  for (const Group& group : kv_groups()) used += group.held;
  return used;
}

int64_t PagePool::cached_pages() const {
  int64_t cached = 0;
  for (const Group& group : kv_groups()) cached += group.cached();
  return cached;
}

int PagePool::pages_needed(int group, int tokens) const {
  const int window = groups_[group].shape.window;
  return window == 0 ? pages_for(tokens) : std::min(pages_for(tokens), pages_in_window(window));
}

int PagePool::first_needed(int group, int position) const {
  const int window = groups_[group].shape.window;
  return window == 0 ? 0 : std::max(0, position + 1 - window) / api::kPageTokens;
}

bool PagePool::attends_past(const Gaps& gaps, int pages) const {
  for (int group = 0; group < groups(); ++group) {
    if (gaps[group] > first_needed(group, pages * api::kPageTokens)) return false;
  }
  return true;
}

int PagePool::capacity() const {
  int64_t tokens = std::numeric_limits<int>::max();
  for (const Group& group : kv_groups()) {
    const bool slides = group.shape.window > 0 && group.shape.pages >= pages_in_window(group.shape.window);
    if (!slides) tokens = std::min(tokens, int64_t{group.shape.pages} * api::kPageTokens);
  }
  return static_cast<int>(tokens);
}

bool PagePool::audit(std::span<const PageLease* const> leases) const {
  for (int index = 0; index <= kSnapshots; ++index) {
    const Group& group = groups_[index];
    std::vector<int> holders(group.pages.size());
    for (const PageLease* lease : leases) {
      for (const api::PageId page : lease->all_held(index)) {
        if (page != api::PageId::none) ++holders.at(static_cast<int>(page));
      }
    }
    std::vector<int> listed(group.pages.size());
    for (const int page : group.freed) listed[page] += group.pages[page].node == nullptr ? 1 : 2;
    for (int page = group.oldest; page != kNone; page = group.pages[page].newer) ++listed[page];
    for (int id = 0; id < std::ssize(group.pages); ++id) {
      const Page& page = group.pages[id];
      const int pins = page.node != nullptr && page.node->pinned() ? 1 : 0;
      if (page.holders != holders[id] + pins || listed[id] != (page.holders == 0 ? 1 : 0)) return false;
      if (page.node != nullptr ? page.node->pages[index] != api::PageId{id} : page.holders > 1) return false;
    }
    if (std::ranges::count(listed, 0) != group.held) return false;
  }
  if (!leases.empty()) return true;
  const bool keeps_any = used_pages() + cached_pages() + groups_[kSnapshots].held + groups_[kSnapshots].cached() > 0;
  return std::ssize(free_states_) == states_ && (keeps_any || tree_.size() == 0);
}

}  // namespace miser::schedule
