#include "engine/schedule/page_pool.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/check.h"
#include "engine/schedule/page_lease.h"

namespace miser::schedule {
namespace {

// A window touches the most pages when it starts on a page's last position.
int pages_in_window(int window) { return 1 + pages_for(window - 1); }

}  // namespace

PagePool::PagePool(std::span<const api::PageGroup> groups) {
  MISER_CHECK(!groups.empty() && groups.size() <= api::kMaxPageGroups);
  for (const api::PageGroup& shape : groups) {
    Group& group = groups_.emplace_back();
    group.shape = shape;
    group.pages.reserve(shape.pages);
    group.freed.reserve(shape.pages);
  }
}

void PagePool::Group::unlink(int page) {
  const auto [holders, node, older, newer] = pages[page];
  (older == kNone ? oldest : pages[older].newer) = newer;
  (newer == kNone ? newest : pages[newer].older) = older;
}

api::PageId PagePool::take(int index) {
  MISER_CHECK(available(index) > 0);
  Group& group = groups_[index];
  int page = group.oldest;
  if (!group.freed.empty()) {
    page = group.freed.back();
    group.freed.pop_back();
  } else if (std::ssize(group.pages) < group.shape.pages) {
    page = static_cast<int>(group.pages.size());
    group.pages.emplace_back();
  } else {
    group.unlink(page);
    group.pages[page].node->pages[index] = api::PageId::none;
    tree_.release(group.pages[page].node);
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
  (page.older == kNone ? group.oldest : group.pages[page.older].newer) = number;
}

void PagePool::attach(int group, api::PageId id, const PrefixTree::Node* node) {
  node->pages[group] = id;
  PrefixTree::hold(node);
  groups_[group].pages[static_cast<int>(id)].node = node;
  if (node->pinned()) hold(group, id);
}

int64_t PagePool::total_pages() const {
  int64_t total = 0;
  for (const Group& group : groups_) total += group.shape.pages;
  return total;
}

int64_t PagePool::used_pages() const {
  int64_t used = 0;
  for (const Group& group : groups_) used += group.held;
  return used;
}

int64_t PagePool::cached_pages() const {
  int64_t cached = 0;
  for (const Group& group : groups_) cached += group.cached();
  return cached;
}

int PagePool::pages_needed(int group, int tokens) const {
  const int window = groups_[group].shape.window;
  return window == 0 ? pages_for(tokens) : std::min(pages_for(tokens), pages_in_window(window));
}

int PagePool::capacity() const {
  int64_t tokens = std::numeric_limits<int>::max();
  for (const Group& group : groups_) {
    const bool slides = group.shape.window > 0 && group.shape.pages >= pages_in_window(group.shape.window);
    if (!slides) tokens = std::min(tokens, int64_t{group.shape.pages} * api::kPageTokens);
  }
  return static_cast<int>(tokens);
}

bool PagePool::audit(std::span<const PageLease* const> leases) const {
  for (int index = 0; index < groups(); ++index) {
    const Group& group = groups_[index];
    std::vector<int> holders(group.pages.size());
    for (const PageLease* lease : leases) {
      for (const api::PageId page : lease->table(index)) {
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
  return used_pages() + cached_pages() > 0 || !leases.empty() || tree_.size() == 0;
}

}  // namespace miser::schedule
