#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "engine/text/grammar/dfa.h"
#include "engine/text/grammar/string_rule.h"

namespace miser::text::grammar {

using NodeId = int32_t;

struct Literal {
  std::string bytes;
};
struct Sequence {
  std::vector<NodeId> parts;
};
struct Choice {
  std::vector<NodeId> parts;  // without any, it matches nothing
};
struct Repeat {
  NodeId part = 0;  // which must read at least a byte
  Range count;
};
struct Bytes {
  Dfa dfa;
};
struct Characters {
  StringRule rule;
};
// Any bytes, as many as may be.
struct FreeText {};
// A marker. Once it has been read, every other reading of the text so far is given up.
struct Commit {
  std::string bytes;
};
// Reads no byte, but Automaton::kInterrupt.
struct Interrupt {};

using Node = std::variant<Choice, Literal, Sequence, Repeat, Bytes, Characters, FreeText, Commit, Interrupt>;

// A context-free grammar over bytes. No node may lead back to itself without reading.
class Grammar {
 public:
  NodeId add(Node node);
  NodeId literal(std::string bytes) { return add(Literal{std::move(bytes)}); }
  NodeId sequence(std::vector<NodeId> parts) { return add(Sequence{std::move(parts)}); }
  NodeId choice(std::vector<NodeId> parts) { return add(Choice{std::move(parts)}); }
  void set(NodeId id, Node node) { nodes_[id] = std::move(node); }

  // By node: whether any text matches it.
  std::vector<bool> satisfiable() const;

  // Takes out whatever could not be finished, so that a reply never meets a dead end. False if nothing is left.
  bool finish(NodeId root);

  const Node& operator[](NodeId id) const { return nodes_[id]; }
  NodeId root() const { return root_; }
  const std::string& committing_bytes() const { return committing_bytes_; }  // the last of each Commit, once
  size_t bytes() const { return bytes_; }                                    // of memory, roughly

 private:
  std::vector<Node> nodes_;
  NodeId root_ = 0;
  std::string committing_bytes_;
  size_t bytes_ = 0;
};

}  // namespace miser::text::grammar
