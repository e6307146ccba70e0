#include "engine/text/jinja/loop.h"

#include <limits>

#include "engine/text/jinja/arguments.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/operators.h"

namespace miser::text::jinja {

Loop::Loop(List source, int level, const Hooks& hooks)
    : source_(std::move(source)), level_(level), hooks_(&hooks), filtered_(hooks.accepts) {}

bool Loop::reaches(int64_t index) {
  if (!filtered_) return index < std::ssize(source_);
  while (index >= std::ssize(accepted_) && asked_ < source_.size() && hooks_ != nullptr) {
    const uint32_t position = asked_++;
    if (!hooks_->accepts(source_[position])) continue;
    reservation_.add(2 * sizeof(position));
    accepted_.push_back(position);
  }
  return index < std::ssize(accepted_);
}

int64_t Loop::length() {
  reaches(std::numeric_limits<int64_t>::max());
  return filtered_ ? std::ssize(accepted_) : std::ssize(source_);
}

Value Loop::recurse(const Value& items) const {
  if (hooks_ == nullptr || !hooks_->recurse) fail("only a running loop that is marked 'recursive' can be called");
  return hooks_->recurse(items);
}

Value Loop::changed(const Arguments& arguments) {
  ListBuilder values;
  for (const Value& value : arguments.positional) values.add(value);
  if (memory_ == nullptr) memory_ = Namespace::create();
  const Value* last = memory_->attributes.find(Str());
  if (last != nullptr && equal(*last, values.list())) return false;
  memory_->attributes.set(Str(), values.list());
  return true;
}

Value Loop::attribute(const Value& self, const Str& name) {
  Loop& loop = *self.loop();
  const int64_t index = loop.index_;
  const std::string_view which = name.view();
  if (which == "index0") return index;
  if (which == "index") return index + 1;
  if (which == "first") return index == 0;
  if (which == "last") return !loop.reaches(index + 1);
  if (which == "length") return loop.length();
  if (which == "revindex") return loop.length() - index;
  if (which == "revindex0") return loop.length() - index - 1;
  if (which == "depth") return loop.level_ + 1;
  if (which == "depth0") return loop.level_;
  if (which == "cycle") {
    const auto cycle = [](const Value& bound, const Arguments& arguments) {
      if (arguments.positional.empty()) fail("loop.cycle needs something to cycle through");
      return arguments.positional[bound.loop()->index_ % arguments.positional.size()];
    };
    return make_function("cycle", cycle, self);
  }
  if (which == "changed") {
    return make_function(
        "changed", [](const Value& bound, const Arguments& arguments) { return bound.loop()->changed(arguments); },
        self);
  }
  if (which == "previtem" && index > 0) return loop.at(index - 1);
  if (which == "nextitem" && loop.reaches(index + 1)) return loop.at(index + 1);
  return Undefined{name, "loop"};
}

}  // namespace miser::text::jinja
