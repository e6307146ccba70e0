#include "engine/schedule/page_pool.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace miser::schedule {
namespace {

using Groups = std::vector<api::PageGroup>;
using Leases = std::vector<const PageLease*>;

std::vector<int> ids(const PageLease& lease, int group = 0) {
  std::vector<int> pages;
  for (const api::PageId page : lease.table(group)) pages.push_back(static_cast<int>(page));
  return pages;
}

PageLease covering(PagePool& pool, int tokens) {
  PageLease lease(pool, 1000);
  lease.cover(tokens);
  return lease;
}

TEST(PagePool, ReusesThePagesFreedLastBeforeFreshOnesInAscendingOrder) {
  PagePool pool(Groups{{.pages = 10}});
  PageLease first = covering(pool, 33);
  PageLease second = covering(pool, 64);
  EXPECT_EQ(ids(first), (std::vector{0, 1}));
  EXPECT_EQ(ids(second), (std::vector{2, 3}));
  first = PageLease();
  second = PageLease();
  EXPECT_EQ(pool.used_pages(), 0);
  EXPECT_EQ(ids(covering(pool, 6 * 32)), (std::vector{2, 3, 0, 1, 4, 5}));
}

TEST(PagePool, AMovedLeaseFreesItsPagesOnce) {
  PagePool pool(Groups{{.pages = 4}});
  {
    PageLease from = covering(pool, 40);
    const PageLease to(std::move(from));
    EXPECT_EQ(pool.used_pages(), 2);
    EXPECT_TRUE(pool.audit(Leases{&to}));
  }
  EXPECT_TRUE(pool.audit({}));
}

TEST(PagePool, ReachIsSetByTheScarcestGroup) {
  PagePool pool(Groups{{.pages = 8}, {.pages = 3, .window = 40}});
  const PageLease other = covering(pool, 1);
  EXPECT_EQ(covering(pool, 10).reach(), 64);
  EXPECT_EQ(pool.total_pages(), 11);
}

TEST(PagePool, AWindowFreesAPageJustWhenNoTokenCanSeeIt) {
  PagePool pool(Groups{{.pages = 8}, {.pages = 8, .window = 40}});
  PageLease lease = covering(pool, 100);
  lease.slide_to(70);  // sees positions 31 to 70
  EXPECT_EQ(ids(lease, 1), (std::vector{0, 1, 2, 3}));
  lease.slide_to(71);
  EXPECT_EQ(ids(lease, 1), (std::vector{-1, 1, 2, 3}));
  EXPECT_EQ(ids(lease, 0), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(pool.used_pages(), 7);
  EXPECT_TRUE(pool.audit(Leases{&lease}));
}

TEST(PagePool, PagesNeededIsThePeakOfASlidingLease) {
  for (const int window : {1, 2, 32, 33, 34, 64, 65, 66, 100}) {
    PagePool pool(Groups{{.pages = 20, .window = window}});
    PageLease lease(pool, 300);
    int64_t peak = 0;
    for (int tokens = 1; tokens <= 300; ++tokens) {
      lease.cover(tokens);
      peak = std::max(peak, pool.used_pages());
      ASSERT_EQ(pool.pages_needed(0, tokens), peak) << "window " << window << ", tokens " << tokens;
      lease.slide_to(tokens);
    }
  }
}

TEST(PagePool, OnlyAGroupThatCannotSlideLimitsCapacity) {
  EXPECT_EQ(PagePool(Groups{{.pages = 9}, {.pages = 3, .window = 64}}).capacity(), 9 * 32);
  EXPECT_EQ(PagePool(Groups{{.pages = 9}, {.pages = 2, .window = 64}}).capacity(), 2 * 32);
}

TEST(PagePool, TheAuditFindsLeakedAndSharedPages) {
  PagePool pool(Groups{{.pages = 4}});
  const PageLease first = covering(pool, 1);
  const PageLease second = covering(pool, 1);
  EXPECT_TRUE(pool.audit(Leases{&first, &second}));
  EXPECT_FALSE(pool.audit(Leases{&first}));
  EXPECT_FALSE(pool.audit(Leases{&first, &first}));
}

}  // namespace
}  // namespace miser::schedule
