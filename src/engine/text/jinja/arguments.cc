#include "engine/text/jinja/arguments.h"

#include <algorithm>

#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/print.h"

namespace miser::text::jinja {

const Value& Argument::operator*() const {
  if (value_ == nullptr) fail("the argument '{}' is missing", name_);
  return *value_;
}

const Value* Arguments::find(std::string_view name) const {
  for (const auto& [key, value] : named) {
    spend_bytes(name.size());
    if (key.as_str().view() == name) return &value;
  }
  return nullptr;
}

Arguments Arguments::without_first(size_t count) const {
  return {{positional.begin() + static_cast<ptrdiff_t>(std::min(count, positional.size())), positional.end()}, named};
}

void Arguments::fill(std::span<Argument> parameters) const {
  if (positional.size() > parameters.size()) {
    fail("expected at most {} arguments, not {}", parameters.size(), positional.size());
  }
  for (size_t i = 0; i < positional.size(); ++i) parameters[i].value_ = &positional[i];
  for (const Dict::Entry& entry : named) {
    const Str& name = entry.key.as_str();
    const auto parameter = std::find_if(parameters.begin(), parameters.end(),
                                        [&](const Argument& other) { return other.name_ == name.view(); });
    if (parameter == parameters.end()) fail("unknown argument {}", quoted(name));
    if (parameter->given()) fail("the argument {} is given twice", quoted(name));
    parameter->value_ = &entry.value;
  }
}

}  // namespace miser::text::jinja
