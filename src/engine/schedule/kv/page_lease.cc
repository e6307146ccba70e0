#include "engine/schedule/kv/page_lease.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/check.h"

namespace miser::schedule {
namespace {

// The most of a long prompt that is prefilled again after a preemption, or by the first prompt to branch from it.
constexpr int kSnapshotInterval = 1024;

// A template may render the end of a prompt otherwise once the reply follows, as when it drops an opening <think>.
constexpr int kUnsteadyTokens = 6;

int floor_to(int position, int unit) { return position / unit * unit; }

int full_pages(std::span<const api::TokenId> tokens) { return static_cast<int>(tokens.size() / api::kPageTokens); }

}  // namespace

void StateLease::take_slot() {
  if (!pool_->recurrent() || slot_ != kNoSlot) return;
  MISER_CHECK(has_room());
  slot_ = pool_->free_states_.back();
  pool_->free_states_.pop_back();
}

void StateLease::give_back() {
  if (slot_ != kNoSlot) pool_->free_states_.push_back(std::exchange(slot_, kNoSlot));
  drop(origin_);
  for (api::Snapshot& snapshot : saved_) drop(snapshot);
}

void StateLease::drop(api::Snapshot& snapshot) {
  if (snapshot.id != api::PageId::none) pool_->release(kSnapshots, std::exchange(snapshot, {}).id);
}

void StateLease::resume(api::Snapshot origin) {
  pool_->hold(kSnapshots, origin.id);
  drop(origin_);
  origin_ = origin;
  settled_ = origin.position;
}

void StateLease::pass(int position) {
  if (position > origin_.position) drop(origin_);
}

// The page of its last position is published whole once the prompt fills it, and cannot also be a shorter leaf's.
void StateLease::expect_sequel(int position) { sequel_ = (position + 1) % api::kPageTokens == 0 ? 0 : position; }

void StateLease::stage(api::SequenceStep& step, int certain) {
  const auto end = static_cast<int>(step.tokens.size());
  step.state = {.slot = slot_,
                .origin = step.computed == origin_.position ? origin_.id : api::PageId::none,
                .replayed = step.computed - settled_,
                .drafted = std::max(0, end - certain)};
  MISER_CHECK(step.state.replayed >= 0 && certain >= settled_);
  settled_ = std::min(end, certain);
}

// Any earlier snapshot under this index that is not published yet is written over.
void StateLease::save(api::SequenceStep& step, size_t index, int position) {
  if (position <= step.computed - step.state.replayed || position > settled_) return;
  if (std::ranges::count(step.state.saves, position, &api::Snapshot::position) > 0) return;
  api::Snapshot& snapshot = saved_[index];
  if (snapshot.id == api::PageId::none && pool_->available(kSnapshots) == 0) return;
  snapshot = {snapshot.id == api::PageId::none ? pool_->take(kSnapshots) : snapshot.id, position};
  step.state.saves[index] = snapshot;
}

void StateLease::save_in_prefill(api::SequenceStep& step, int prefill_end) {
  save(step, 0, branch_);
  save(step, 1, floor_to(prefill_end - kUnsteadyTokens, api::kPageTokens));
  save(step, 2, sequel_ > 0 && settled_ >= sequel_ ? sequel_ : floor_to(settled_, kSnapshotInterval));
}

// Its last page may reach into what the template adds after the shared text.
void StateLease::save_pinned(api::SequenceStep& step, int prefill_end) {
  save(step, 0, floor_to(prefill_end, api::kPageTokens));
  if (pool_->available(kSnapshots) > 1) save(step, 1, floor_to(prefill_end, api::kPageTokens) - api::kPageTokens);
}

// A reply keeps one, at its last full page. Replies leave half of the snapshots to prompts.
void StateLease::save_in_decode(api::SequenceStep& step) {
  const bool has_one = saved_[2].id != api::PageId::none;
  if (has_one || 2 * pool_->available(kSnapshots) > pool_->pages(kSnapshots))
    save(step, 2, floor_to(settled_, api::kPageTokens));
}

void StateLease::publish(const PrefixTree::Node* node, int position) {
  for (api::Snapshot& snapshot : saved_) {
    if (snapshot.id == api::PageId::none || snapshot.position > position) continue;
    const PrefixTree::Node* place = node;
    for (int at = position; at > snapshot.position; at -= api::kPageTokens) place = place->parent;
    publish(snapshot, place);
  }
}

void StateLease::publish(api::Snapshot& snapshot, const PrefixTree::Node* node) {
  if (node->pages[kSnapshots] == api::PageId::none) pool_->attach(kSnapshots, snapshot.id, node);
  drop(snapshot);
}

int StateLease::saved_within_page() const {
  return saved_[2].position % api::kPageTokens == 0 ? 0 : saved_[2].position;
}

void StateLease::publish_within_page(const PrefixTree::Node* node) { publish(saved_[2], node); }

std::vector<api::PageId> StateLease::held() const {
  std::vector<api::PageId> ids = {origin_.id};
  for (const api::Snapshot& snapshot : saved_) ids.push_back(snapshot.id);
  return ids;
}

PageLease::PageLease(PagePool& pool, int max_tokens, std::string_view scope,
                     std::span<const api::EmbeddingRows> embeddings)
    : pool_(&pool), scope_(scope), embeddings_(embeddings), state_(pool) {
  for (int group = 0; group < pool.groups(); ++group) tables_[group].pages.reserve(pages_for(max_tokens));
}

PageLease::PageLease(PageLease&& other) noexcept { *this = std::move(other); }

PageLease& PageLease::operator=(PageLease&& other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(tables_, other.tables_);
  std::swap(scope_, other.scope_);
  std::swap(embeddings_, other.embeddings_);
  std::swap(node_, other.node_);
  std::swap(published_, other.published_);
  std::swap(state_, other.state_);
  std::swap(source_, other.source_);
  std::swap(copy_at_, other.copy_at_);
  return *this;
}

PageLease::~PageLease() {
  if (pool_ == nullptr) return;
  release_source();
  truncate(0);
  state_.give_back();
  pool_->tree_.release(node_);
}

// Backwards, so that a prefix's end is evicted before its start, and the next sequence gets free pages in order.
void PageLease::truncate(int pages) {
  for (int group = 0; group < pool_->groups(); ++group) {
    for (std::vector<api::PageId>& table = tables_[group].pages; std::ssize(table) > pages; table.pop_back()) {
      if (table.back() != api::PageId::none) pool_->release(group, table.back());
    }
  }
}

void PageLease::advance(const PrefixTree::Node* node) {
  PrefixTree::hold(node);
  pool_->tree_.release(std::exchange(node_, node));
  ++published_;
}

bool PageLease::has_all_pages(const PrefixTree::Node* node) const {
  return std::ranges::count(std::span(node->pages).first(pool_->groups()), api::PageId::none) == 0;
}

PageLease::Prefix PageLease::longest_match(std::span<const api::TokenId> tokens, Reuse reuse) {
  const auto has_state = [&](const PrefixTree::Node* node) {
    return !pool_->recurrent() || node->pages[kSnapshots] != api::PageId::none;
  };
  const auto can_copy = [&](PrefixTree::Match match) {
    return match.tokens < api::kPageTokens && has_all_pages(match.node) && has_state(match.node) &&
           (!pool_->recurrent() || match.tokens == match.node->size);
  };
  PagePool::Gaps gaps{};
  Prefix longest;
  const PrefixTree::Node* node = node_;
  for (int end = published_;; ++end) {
    const bool has_kv = pool_->attends_past(gaps, end);
    if (has_kv && end > published_ && has_state(node)) longest = {end};

    const PrefixTree::Edge edge = page_of(tokens, end);
    const PrefixTree::Node* const next = end < full_pages(tokens) ? pool_->tree_.find(node, scope_, edge) : nullptr;
    if (has_kv && reuse == Reuse::tokens && (next == nullptr || !has_all_pages(next) || !has_state(next))) {
      const PrefixTree::Match rest = pool_->tree_.closest(node, scope_, edge, can_copy);
      if (rest.node != nullptr) longest = {end, rest};
    }
    if (next == nullptr) return longest;
    node = next;
    expect_branch((end + 1) * api::kPageTokens);
    for (int group = 0; group < pool_->groups(); ++group) {
      if (node->pages[group] == api::PageId::none) gaps[group] = end + 1;
    }
  }
}

// The copy needs a page while its source is still held, or the sequence could wait for ever.
bool PageLease::has_room_to_copy(Prefix prefix) const {
  for (int group = 0; group < pool_->groups(); ++group) {
    const int shared = prefix.pages - std::max(published_, pool_->first_needed(group, prefix.tokens()));
    if (pool_->available(group) < std::max(shared, 0) + 2) return false;
  }
  return true;
}

int PageLease::adopt(std::span<const api::TokenId> tokens, int computed, Reuse reuse) {
  if (scope_.empty()) return computed;
  Prefix prefix = longest_match(tokens, reuse);
  if (prefix.rest.node != nullptr && !has_room_to_copy(prefix)) prefix = longest_match(tokens, Reuse::pages);
  const int end = prefix.tokens();
  if (end <= computed) return computed;
  release_source();
  truncate(published_);
  while (published_ < prefix.pages) {
    advance(pool_->tree_.find(node_, scope_, page_of(tokens, published_)));
    for (int group = 0; group < pool_->groups(); ++group) {
      const bool needed = published_ > pool_->first_needed(group, end);
      if (needed) pool_->hold(group, node_->pages[group]);
      tables_[group].pages.push_back(needed ? node_->pages[group] : api::PageId::none);
    }
  }
  source_ = prefix.rest.node;
  copy_at_ = end;
  for (int group = 0; source_ != nullptr && group < pool_->groups(); ++group) pool_->hold(group, source_->pages[group]);
  if (pool_->recurrent()) state_.resume({(source_ != nullptr ? source_ : node_)->pages[kSnapshots], end});
  slide_to(end);
  return end;
}

void PageLease::release_source() {
  for (int group = 0; source_ != nullptr && group < pool_->groups(); ++group)
    pool_->release(group, source_->pages[group]);
  source_ = nullptr;
}

// If another sequence was first to publish the page, this one keeps its copy to itself.
const PrefixTree::Node* PageLease::publish_page(PrefixTree::Edge edge) {
  // A shorter page that begins alike serves no prompt that this one does not, unless it has a snapshot.
  const PrefixTree::Match shorter = pool_->tree_.closest(node_, scope_, edge, [&](PrefixTree::Match match) {
    return match.tokens == match.node->size && match.tokens < std::ssize(edge.tokens) && !match.node->pinned() &&
           match.node->pages[kSnapshots] == api::PageId::none;
  });
  if (shorter.node != nullptr) pool_->free_pages_of(shorter.node);

  const PrefixTree::Node* const node = pool_->tree_.find_or_add(node_, scope_, edge);
  for (int group = 0; group < pool_->groups(); ++group) {
    const api::PageId page = tables_[group].pages[published_];
    if (node->pages[group] == api::PageId::none && page != api::PageId::none) pool_->attach(group, page, node);
  }
  return node;
}

void PageLease::publish(std::span<const api::TokenId> tokens) {
  while (!scope_.empty() && published_ < full_pages(tokens)) advance(publish_page(page_of(tokens, published_)));
  state_.publish(node_, published_ * api::kPageTokens);
}

void PageLease::share_last_page(std::span<const api::TokenId> tokens) {
  const PrefixTree::Edge edge = page_of(tokens, published_);
  if (pool_->recurrent() || edge.tokens.empty() || edge.digest != 0 || !has_room_to_copy({published_})) return;
  if (pool_->tree_.find(node_, scope_, edge) != nullptr) return;
  source_ = publish_page(edge);
  copy_at_ = static_cast<int>(tokens.size());
  for (int group = 0; group < pool_->groups(); ++group) pool_->hold(group, source_->pages[group]);
  truncate(published_);
}

void PageLease::publish_all(std::span<const api::TokenId> tokens) {
  publish(tokens);
  if (scope_.empty() || source_ != nullptr) return;
  if (pool_->recurrent()) {
    if (state_.saved_within_page() == 0) return;
    tokens = tokens.first(state_.saved_within_page());
  }
  const PrefixTree::Edge edge = page_of(tokens, published_);
  if (edge.tokens.empty() || edge.digest != 0) return;
  if (pool_->recurrent()) return state_.publish_within_page(publish_page(edge));
  const auto is_whole = [&](PrefixTree::Match match) { return has_all_pages(match.node); };
  if (pool_->tree_.closest(node_, scope_, edge, is_whole).tokens < std::ssize(edge.tokens)) publish_page(edge);
}

std::vector<api::PageId> PageLease::all_held(int group) const {
  if (group == kSnapshots) return state_.held();
  std::vector<api::PageId> pages = tables_[group].pages;
  if (source_ != nullptr && group < pool_->groups()) pages.push_back(source_->pages[group]);
  return pages;
}

int PageLease::reach() const {
  if (!state_.has_room()) return 0;
  int64_t tokens = std::numeric_limits<int>::max();
  for (int group = 0; group < pool_->groups(); ++group) {
    tokens = std::min<int64_t>(tokens, (std::ssize(tables_[group].pages) + pool_->available(group)) * api::kPageTokens);
  }
  return static_cast<int>(tokens);
}

void PageLease::cover(int tokens) {
  state_.take_slot();
  for (int group = 0; group < pool_->groups(); ++group) {
    std::vector<api::PageId>& pages = tables_[group].pages;
    while (std::ssize(pages) < pages_for(tokens)) pages.push_back(pool_->take(group));
  }
}

void PageLease::stage(api::SequenceStep& step, int certain, std::optional<int> prefill_end) {
  for (int group = 0; group < pool_->groups(); ++group) {
    step.pages[group] = table(group);
    if (source_ != nullptr) step.copied[group] = source_->pages[group];
  }
  if (!pool_->recurrent()) return;
  state_.stage(step, certain);
  if (scope_.empty()) return;
  if (scope_ == PrefixTree::kPinned) {
    state_.save_pinned(step, prefill_end.value_or(0));
  } else if (prefill_end) {
    state_.save_in_prefill(step, *prefill_end);
  } else {
    state_.save_in_decode(step);
  }
}

void PageLease::note_computed(int position) {
  state_.pass(position);
  if (position > copy_at_) release_source();
}

void PageLease::slide_to(int position) {
  note_computed(position);
  for (int group = 0; group < pool_->groups(); ++group) {
    for (Table& table = tables_[group]; table.first_held < pool_->first_needed(group, position); ++table.first_held) {
      const api::PageId page = std::exchange(table.pages[table.first_held], api::PageId::none);
      if (page != api::PageId::none) pool_->release(group, page);
    }
  }
}

}  // namespace miser::schedule
