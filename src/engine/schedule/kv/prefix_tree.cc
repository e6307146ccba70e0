#include "engine/schedule/kv/prefix_tree.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

namespace miser::schedule {
namespace {

// closest() passes over at most this many unusable siblings on each side.
constexpr int kMostSiblingsTried = 64;

bool is_public(const PrefixTree::Node* node) { return node == nullptr || node->pinned(); }

}  // namespace

PrefixTree::Edge PrefixTree::Edge::of(std::span<const api::TokenId> tokens,
                                      std::span<const api::EmbeddingRows> embeddings, int page) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  const int start = page * api::kPageTokens;
  Edge edge = {tokens.subspan(start, std::min<size_t>(api::kPageTokens, tokens.size() - start))};
  for (const api::EmbeddingRows& rows : embeddings) {
    if (rows.first >= start + api::kPageTokens || rows.first + rows.count <= start) continue;
    for (const uint64_t part : {rows.digest, static_cast<uint64_t>(rows.first), static_cast<uint64_t>(rows.count)})
      edge.digest = std::rotl((edge.digest ^ part) * kOddMultiplier, 32);
  }
  return edge;
}

PrefixTree::Key PrefixTree::key(const Node* parent, std::string_view scope, Edge edge) {
  const std::string_view bytes(reinterpret_cast<const char*>(edge.tokens.data()), edge.tokens.size_bytes());
  return {reinterpret_cast<uintptr_t>(parent), scope, bytes, edge.digest};
}

const PrefixTree::Node* PrefixTree::find(const Node* parent, std::string_view scope, Edge edge) const {
  auto found = nodes_.find(key(parent, is_public(parent) ? kPinned : "", edge));
  if (found == nodes_.end() && is_public(parent)) found = nodes_.find(key(parent, scope, edge));
  return found == nodes_.end() ? nullptr : &*found;
}

const PrefixTree::Node* PrefixTree::find_or_add(const Node* parent, std::string_view scope, Edge edge) {
  if (const Node* found = find(parent, scope, edge)) return found;
  Node node = {.parent = parent,
               .scope = std::string(is_public(parent) ? scope : ""),
               .size = static_cast<int>(edge.tokens.size()),
               .digest = edge.digest};
  std::ranges::copy(edge.tokens, node.tokens.begin());
  node.pages.fill(api::PageId::none);
  hold(parent);
  return &*nodes_.insert(std::move(node)).first;
}

// Siblings are sorted by their tokens, so the further one lies from the edge's own place, the less it has in common.
PrefixTree::Match PrefixTree::closest(const Node* parent, std::string_view scope, Edge edge,
                                      const std::function<bool(Match)>& usable) const {
  Match best;
  if (edge.digest != 0) return best;
  const auto search = [&](std::string_view among) {
    const auto scan = [&](auto at, auto end) {
      for (int tried = 0; at != end && tried < kMostSiblingsTried; ++at, ++tried) {
        const auto common = std::ranges::mismatch(edge.tokens, at->edge().tokens).in1 - edge.tokens.begin();
        if (at->parent != parent || at->scope != among || common <= best.tokens) return;
        if (const Match match = {&*at, static_cast<int>(common)}; at->digest == 0 && usable(match)) best = match;
      }
    };
    const auto place = nodes_.lower_bound(key(parent, among, edge));
    scan(place, nodes_.end());
    scan(std::make_reverse_iterator(place), nodes_.rend());
  };
  search(is_public(parent) ? kPinned : "");
  if (is_public(parent)) search(scope);
  return best;
}

void PrefixTree::hold(const Node* node) {
  if (node != nullptr) ++node->holders;
}

void PrefixTree::release(const Node* node) {
  while (node != nullptr && --node->holders == 0) {
    const auto place = nodes_.find(*node);
    node = node->parent;
    nodes_.erase(place);
  }
}

}  // namespace miser::schedule
