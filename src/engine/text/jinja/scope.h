#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "engine/text/jinja/syntax.h"

namespace miser::text::jinja {

// The variables of one block. Scopes live on the stack, so a parent outlives its children.
class Scope {
 public:
  explicit Scope(Scope* parent) : parent_(parent) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  // Here or in a parent; nullptr if the template has not set it.
  const Value* find(Symbol symbol) {
    int hops = 0;
    for (Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      if (++hops % 4 == 0) spend();
      if (const Value* found = scope->own(symbol)) return found;
    }
    return nullptr;
  }

  void set(Symbol symbol, Value value) {
    if (Value* known = own(symbol)) {
      *known = std::move(value);
    } else {
      variables_.emplace_back(symbol, std::move(value));
    }
  }

  void clear() { variables_.clear(); }

  // For a macro, which a namespace can carry out of the scope that it was defined in.
  std::weak_ptr<Scope*> handle() {
    if (!handle_) handle_ = std::make_shared<Scope*>(this);
    return handle_;
  }

 private:
  static constexpr size_t kScannedInAStep = 32;

  Value* own(Symbol symbol) {
    if (variables_.size() >= kScannedInAStep) spend(variables_.size() / kScannedInAStep);
    for (auto& [known, value] : variables_) {
      if (known == symbol) return &value;
    }
    return nullptr;
  }

  Scope* parent_;
  std::vector<std::pair<Symbol, Value>> variables_;
  std::shared_ptr<Scope*> handle_;
};

}  // namespace miser::text::jinja
