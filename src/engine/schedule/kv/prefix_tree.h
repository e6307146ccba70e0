#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <tuple>

#include "core/api/step.h"

namespace miser::schedule {

using api::kSnapshots;

// The index of the prefix cache: a tree with a page of tokens on every edge. An edge to a leaf may have less than a
// page. Tokens are compared in full, so no hash collision can hand a request another's pages. Only embedding rows are
// compared by their digest.
//
// A scope is a namespace. Each has a tree of its own, which hangs from the root or from the end of a pinned prefix.
class PrefixTree {
 public:
  struct Edge {
    std::span<const api::TokenId> tokens;
    uint64_t digest = 0;  // of the embedding rows in the page; 0 if it has none

    // A sequence's page, as far as its tokens go.
    static Edge of(std::span<const api::TokenId> tokens, std::span<const api::EmbeddingRows> embeddings, int page);
  };

  // Every scope sees the prefixes of this one.
  static constexpr std::string_view kPinned = "pinned";

  struct Node {
    const Node* parent = nullptr;
    std::string scope;  // empty where the parent implies it
    std::array<api::TokenId, api::kPageTokens> tokens{};
    int size = 0;  // of them
    uint64_t digest = 0;

    mutable std::array<api::PageId, kSnapshots + 1> pages{};  // `none` where it was evicted
    mutable int holders = 0;                                  // its children, its pages, and leases that end here

    bool pinned() const { return scope == kPinned; }
    Edge edge() const { return {std::span(tokens).first(size), digest}; }
  };

  struct Match {
    const Node* node = nullptr;
    int tokens = 0;  // that its edge has in common with the one asked for
  };

  // nullptr stands for the root, and as a result for "not there".
  const Node* find(const Node* parent, std::string_view scope, Edge edge) const;
  // A new node has no pages and no holder.
  const Node* find_or_add(const Node* parent, std::string_view scope, Edge edge);
  // Among the children that are `usable`, the one whose edge begins most like this one. Pages with embedding rows match
  // only whole, so never here.
  Match closest(const Node* parent, std::string_view scope, Edge edge, const std::function<bool(Match)>& usable) const;

  static void hold(const Node* node);
  void release(const Node* node);  // a node goes with its last holder

  size_t size() const { return nodes_.size(); }

 private:
  using Key = std::tuple<uintptr_t, std::string_view, std::string_view, uint64_t>;
  static Key key(const Node* parent, std::string_view scope, Edge edge);

  struct Order {
    using is_transparent = void;
    static Key of(const Node& node) { return key(node.parent, node.scope, node.edge()); }
    static const Key& of(const Key& key) { return key; }
    bool operator()(const auto& a, const auto& b) const { return of(a) < of(b); }
  };

  std::set<Node, Order> nodes_;
};

}  // namespace miser::schedule
