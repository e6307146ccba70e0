#include "engine/text/grammar/grammar.h"

namespace miser::text::grammar {

NodeId Grammar::add(Node node) {
  bytes_ += 2 * sizeof(Node);
  if (const auto* text = std::get_if<Literal>(&node)) bytes_ += text->bytes.size();
  if (const auto* automaton = std::get_if<Bytes>(&node)) bytes_ += automaton->dfa.bytes();
  if (const auto* characters = std::get_if<Characters>(&node)) bytes_ += characters->rule.bytes();
  if (const auto* marker = std::get_if<Commit>(&node)) {
    if (committing_bytes_.find(marker->bytes.back()) == std::string::npos) committing_bytes_ += marker->bytes.back();
  }
  nodes_.push_back(std::move(node));
  return static_cast<NodeId>(nodes_.size()) - 1;
}

std::vector<bool> Grammar::satisfiable() const {
  std::vector<std::vector<NodeId>> users(nodes_.size());
  std::vector<int64_t> missing(nodes_.size());  // parts that must yet be found satisfiable
  std::vector<NodeId> found;
  for (NodeId id = 0; id < std::ssize(nodes_); ++id) {
    const auto needs = [&](std::span<const NodeId> parts, int64_t count) {
      for (const NodeId part : parts) users[part].push_back(id);
      missing[id] = count;
    };
    const Node& node = nodes_[id];
    if (const auto* all = std::get_if<Sequence>(&node)) needs(all->parts, std::ssize(all->parts));
    if (const auto* any = std::get_if<Choice>(&node)) needs(any->parts, 1);
    if (const auto* repeat = std::get_if<Repeat>(&node)) {
      needs({&repeat->part, 1}, repeat->count.first > repeat->count.last ? 2 : std::min(repeat->count.first, 1));
    }
    if (const auto* automaton = std::get_if<Bytes>(&node)) needs({}, automaton->dfa.empty() ? 1 : 0);
    if (const auto* characters = std::get_if<Characters>(&node)) needs({}, characters->rule.empty() ? 1 : 0);
    if (missing[id] == 0) found.push_back(id);
  }
  std::vector<bool> result(nodes_.size());
  for (size_t i = 0; i < found.size(); ++i) {
    result[found[i]] = true;
    for (const NodeId user : users[found[i]]) {
      if (--missing[user] == 0) found.push_back(user);
    }
  }
  return result;
}

bool Grammar::finish(NodeId root) {
  const std::vector<bool> live = satisfiable();
  for (Node& node : nodes_) {
    if (auto* any = std::get_if<Choice>(&node)) std::erase_if(any->parts, [&](NodeId part) { return !live[part]; });
    if (auto* repeat = std::get_if<Repeat>(&node); repeat != nullptr && !live[repeat->part]) repeat->count.last = 0;
  }
  root_ = root;
  return live[root];
}

}  // namespace miser::text::grammar
