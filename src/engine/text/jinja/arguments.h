#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "engine/text/jinja/value.h"

namespace miser::text::jinja {

// What a call gave for one parameter.
class Argument {
 public:
  explicit Argument(std::string_view name) : name_(name) {}

  bool given() const { return value_ != nullptr; }
  bool has_value() const { return given() && !value_->is_none(); }

  // These two fail if the argument was not given.
  const Value& operator*() const;
  const Value* operator->() const { return &**this; }

  Value value_or(const Value& otherwise) const { return given() ? *value_ : otherwise; }
  int64_t index_or(int64_t otherwise) const { return has_value() ? value_->as_index() : otherwise; }
  bool truth() const { return given() && value_->truth(); }

 private:
  friend struct Arguments;

  std::string_view name_;
  const Value* value_ = nullptr;
};

struct Arguments {
  std::vector<Value> positional;
  std::vector<Dict::Entry> named;  // the keys are strings

  const Value* find(std::string_view name) const;
  Arguments without_first(size_t count) const;

  // Matches the arguments to parameters as Python does: `const auto [width, fill] = arguments.bind("width", "fill")`.
  template <class... Names>
  std::array<Argument, sizeof...(Names)> bind(const Names&... names) const {
    std::array<Argument, sizeof...(Names)> parameters = {Argument(names)...};
    fill(parameters);
    return parameters;
  }
  void expect_none() const { fill({}); }
  const Value& only(std::string_view name) const { return *bind(name)[0]; }

 private:
  void fill(std::span<Argument> parameters) const;
};

}  // namespace miser::text::jinja
