#include "engine/schedule/prefix_tree.h"

#include <algorithm>

namespace miser::schedule {
namespace {

bool is_public(const PrefixTree::Node* node) { return node == nullptr || node->pinned(); }

}  // namespace

PrefixTree::Key PrefixTree::key(const Node* parent, std::string_view scope, Edge tokens) {
  return {
      reinterpret_cast<uintptr_t>(parent), scope, {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()}};
}

const PrefixTree::Node* PrefixTree::find(const Node* parent, std::string_view scope, Edge tokens) const {
  auto found = nodes_.find(key(parent, is_public(parent) ? kPinned : "", tokens));
  if (found == nodes_.end() && is_public(parent)) found = nodes_.find(key(parent, scope, tokens));
  return found == nodes_.end() ? nullptr : &*found;
}

const PrefixTree::Node* PrefixTree::find_or_add(const Node* parent, std::string_view scope, Edge tokens) {
  if (const Node* found = find(parent, scope, tokens)) return found;
  Node node = {parent, std::string(is_public(parent) ? scope : "")};
  std::ranges::copy(tokens, node.tokens.begin());
  node.pages.fill(api::PageId::none);
  hold(parent);
  return &*nodes_.insert(std::move(node)).first;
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
