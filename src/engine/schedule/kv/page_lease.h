#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/schedule/kv/page_pool.h"

namespace miser::schedule {

// The part of a PageLease that deals with recurrent layers: a slot for the state, and snapshots of it. A snapshot is as
// large as many pages, so one is taken only where a later prompt is likely to go on.
class StateLease {
 public:
  StateLease() = default;
  explicit StateLease(PagePool& pool) : pool_(&pool) {}

  bool has_room() const { return !pool_->recurrent() || slot_ != kNoSlot || !pool_->free_states_.empty(); }
  void take_slot();
  void give_back();

  // Holds a cached snapshot until a step has read it, which pass() shows.
  void resume(api::Snapshot origin);
  void pass(int position);

  void expect_branch(int position) { branch_ = std::max(branch_, position); }
  void expect_sequel(int position);

  // Fills in the step's state. Any one of the three that follow may then add snapshots, if there is room for them.
  void stage(api::SequenceStep& step, int certain);
  void save_in_prefill(api::SequenceStep& step, int prefill_end);
  void save_pinned(api::SequenceStep& step, int prefill_end);
  void save_in_decode(api::SequenceStep& step);

  // Offers the snapshots up to `position`, which is where `node` leads, to other sequences.
  void publish(const PrefixTree::Node* node, int position);

  // Where it has a snapshot within a page, or 0.
  int saved_within_page() const;
  void publish_within_page(const PrefixTree::Node* node);

  std::vector<api::PageId> held() const;

 private:
  static constexpr int kNoSlot = -1;

  void save(api::SequenceStep& step, size_t index, int position);
  void publish(api::Snapshot& snapshot, const PrefixTree::Node* node);
  void drop(api::Snapshot& snapshot);

  PagePool* pool_ = nullptr;
  int slot_ = kNoSlot;
  int settled_ = 0;  // tokens that the state has taken in, once the staged step has run
  int branch_ = 0;   // the furthest that another sequence is known to have the same tokens
  int sequel_ = 0;   // where a later prompt will go on from this one
  api::Snapshot origin_;
  decltype(api::StateUse::saves) saved_;  // not published yet
};

// One sequence's pages, with a page table for each group. They go back to the pool with the lease.
// Nothing writes to a page once it is in the prefix tree. So full pages are shared, and a prefix that ends within a
// page gets a copy of that one. With recurrent layers, a prefix is of use only up to a snapshot.
class PageLease {
 public:
  enum class Reuse { pages, tokens };

  PageLease() = default;
  // Sizes the tables for `max_tokens` positions, so that only publish() allocates. Takes no pages yet.
  // It shares pages within `scope`, and none at all if that is empty. Both that and `embeddings` must outlive it.
  PageLease(PagePool& pool, int max_tokens, std::string_view scope = {},
            std::span<const api::EmbeddingRows> embeddings = {});
  PageLease(PageLease&& other) noexcept;
  PageLease& operator=(PageLease&& other) noexcept;
  ~PageLease();

  // Takes the pages of the longest cached prefix of `tokens`, if that is longer than the `computed` positions, whose
  // full pages must have been published. Returns how many positions are computed now.
  int adopt(std::span<const api::TokenId> tokens, int computed, Reuse reuse = Reuse::pages);

  // Offers the full pages of these computed tokens to other sequences.
  void publish(std::span<const api::TokenId> tokens);
  // After publish() of the same tokens, offers the rest of them too if there is room, and goes on in a copy.
  void share_last_page(std::span<const api::TokenId> tokens);
  // As publish(), and the rest of them too. No step may follow.
  void publish_all(std::span<const api::TokenId> tokens);

  // The most positions that cover() could be asked for now.
  int reach() const;

  // Takes pages for the first `tokens` positions, which must be within reach().
  void cover(int tokens);

  // After a step: gives up what it only had to start from.
  void note_computed(int position);

  // The same, and gives up the pages that no token from `position` on attends to.
  void slide_to(int position);

  // Gives a step its tables and its recurrent state, once cover() has taken its pages. The first `certain` tokens are
  // not draft tokens. `prefill_end` is where the prefill ends, if the sequence is in prefill.
  void stage(api::SequenceStep& step, int certain, std::optional<int> prefill_end);

  // Another sequence will want to go on from this position.
  void expect_branch(int position) { state_.expect_branch(position); }
  // The same for any position of the prompt, also within a page.
  void expect_sequel(int position) { state_.expect_sequel(position); }

  std::vector<api::PageId> all_held(int group) const;  // for audits. Some may be `none`

  std::span<const api::PageId> table(int group) const { return tables_[group].pages; }
  int held(int group) const { return static_cast<int>(tables_[group].pages.size()) - tables_[group].first_held; }

 private:
  struct Table {
    std::vector<api::PageId> pages;
    int first_held = 0;  // the entries before it are `none`
  };

  struct Prefix {
    int pages = 0;
    PrefixTree::Match rest;  // within the next page

    int tokens() const { return pages * api::kPageTokens + rest.tokens; }
  };

  PrefixTree::Edge page_of(std::span<const api::TokenId> tokens, int page) const {
    return PrefixTree::Edge::of(tokens, embeddings_, page);
  }
  bool has_all_pages(const PrefixTree::Node* node) const;
  Prefix longest_match(std::span<const api::TokenId> tokens, Reuse reuse);
  bool has_room_to_copy(Prefix prefix) const;
  void release_source();
  const PrefixTree::Node* publish_page(PrefixTree::Edge edge);
  void truncate(int pages);
  void advance(const PrefixTree::Node* node);

  PagePool* pool_ = nullptr;
  std::array<Table, api::kMaxPageGroups> tables_;
  std::string_view scope_;
  std::span<const api::EmbeddingRows> embeddings_;
  const PrefixTree::Node* node_ = nullptr;  // where its first `published_` pages lead
  int published_ = 0;
  StateLease state_;

  // The pages from which the step that starts at `copy_at_` copies. They are held until it has run.
  const PrefixTree::Node* source_ = nullptr;
  int copy_at_ = 0;
};

}  // namespace miser::schedule
