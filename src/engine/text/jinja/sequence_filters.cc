#include <algorithm>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"

namespace miser::text::jinja {
namespace {

constexpr List::Flavor kGenerator = List::Flavor::generator;

template <class Change>
List each(const List& items, const Change& change) {
  ListBuilder out;
  for (const Value& item : items) out.add(change(item));
  return out.list();
}

Value attribute_of(const Value& item, const Argument& attribute) {
  return attribute.has_value() ? get_path(item, *attribute) : item;
}

Value folded(const Value& key, const Argument& case_sensitive) {
  return key.str() != nullptr && !case_sensitive.truth() ? change_case(*key.str(), Casing::lower) : key;
}

Value defined_or(const Value& value, const Argument& fallback) {
  return value.undefined() != nullptr && fallback.has_value() ? *fallback : value;
}

// jinja2's map and select take anything false, such as none, for an empty sequence.
List items_if_any(const Value& value) { return value.truth() ? items_of(value) : List(); }

// Calls the filter or test that the argument at `position` names, with the arguments after it.
class NamedCall {
 public:
  NamedCall(const Arguments& arguments, size_t position, const char* kind, const Builtin* (*lookup)(std::string_view))
      : rest_(arguments.without_first(position + 1)) {
    if (position >= arguments.positional.size()) fail("the name of a {} is missing", kind);
    const Str& name = arguments.positional[position].as_str();
    builtin_ = lookup(name.view());
    if (builtin_ == nullptr) fail("unknown {} {}", kind, quoted(name));
  }

  Value operator()(const Value& item) const {
    const StackLevel level;  // map can name map
    spend(rest_.positional.size() + rest_.named.size());
    return builtin_->run(item, rest_);
  }

 private:
  Arguments rest_;
  const Builtin* builtin_ = nullptr;
};

Value length(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return length_of(value);
}

Value to_list(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return Value(items_of(value).as(List::Flavor::list)).from(value.origin());
}

template <int kIndex>
Value end_item(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return get_item(value.str() != nullptr ? value : items_of(value).as(List::Flavor::list), kIndex);
}

Value pairs(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  if (value.undefined() != nullptr) return List().as(kGenerator);
  if (value.dict() == nullptr) value.fail_expecting("a dict");
  return pairs_of(*value.dict()).as(kGenerator);
}

Value joined(const Value& value, const Arguments& arguments) {
  const auto given = arguments.bind("d", "attribute");
  return join(to_str(given[0].value_or(Str())),
              each(items_of(value), [&](const Value& item) { return attribute_of(item, given[1]); }));
}

Value reversed(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  if (value.str() != nullptr) return get_slice(value, None{}, None{}, -1);
  const Value backwards = get_slice(items_of(value).as(List::Flavor::list), None{}, None{}, -1);
  return value.is_list(kGenerator) ? backwards : items_of(backwards).as(kGenerator);
}

Value mapped(const Value& value, const Arguments& arguments) {
  const List items = items_if_any(value);
  if (items.empty()) return items.as(kGenerator);
  if (!arguments.positional.empty()) return each(items, NamedCall(arguments, 0, "filter", find_filter)).as(kGenerator);
  const auto given = arguments.bind("attribute", "default");
  return each(items, [&](const Value& item) { return defined_or(get_path(item, *given[0]), given[1]); }).as(kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value selected(const Value& value, const Arguments& arguments) {
  const List items = items_if_any(value);
  if (items.empty()) return items.as(kGenerator);
  constexpr size_t kTestPosition = kByAttribute ? 1 : 0;
  if (kByAttribute && arguments.positional.empty()) fail("the name of an attribute is missing");
  List verdicts = items;
  if (kByAttribute) verdicts = each(items, [&](const Value& item) { return get_path(item, arguments.positional[0]); });
  if (arguments.positional.size() > kTestPosition) {
    verdicts = each(verdicts, NamedCall(arguments, kTestPosition, "test", find_test));
  }
  ListBuilder out;
  for (size_t i = 0; i < items.size(); ++i) {
    if (verdicts[i].truth() == kKeep) out.add(items[i]);
  }
  return out.list(kGenerator);
}

Value sort(const Value& value, const Arguments& arguments) {
  const auto [reverse, case_sensitive, attribute] = arguments.bind("reverse", "case_sensitive", "attribute");
  const Str comma(",");
  List paths = List::tuple({attribute.value_or(None{})});
  if (attribute.given() && attribute->str() != nullptr) paths = split(*attribute->str(), &comma, -1, Side::left);
  const List items = items_of(value);
  ListBuilder keys;
  for (const Value& item : items) {
    ListBuilder key;
    for (const Value& path : paths) key.add(folded(path.is_none() ? item : get_path(item, path), case_sensitive));
    keys.add(key.list());
  }
  return sorted(items, keys.list(), reverse.truth());
}

Value dict_sort(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind("case_sensitive", "by", "reverse");
  if (value.dict() == nullptr) value.fail_expecting("a dict");
  const Str part = by.value_or(Str("key")).as_str();
  if (part.view() != "key" && part.view() != "value") fail("dictsort sorts by 'key' or 'value', not {}", quoted(part));
  ListBuilder keys;
  for (const auto& [key, item] : value.dict()->entries()) {
    keys.add(folded(part.view() == "key" ? key : item, case_sensitive));
  }
  return sorted(pairs_of(*value.dict()), keys.list(), reverse.truth());
}

Value unique(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, attribute] = arguments.bind("case_sensitive", "attribute");
  Dict seen;
  ListBuilder out;
  for (const Value& item : items_of(value)) {
    seen.set(folded(attribute_of(item, attribute), case_sensitive), None{});
    if (seen.entries().size() > out.size()) out.add(item);
  }
  return out.list(kGenerator);
}

template <bool kLargest>
Value extreme(const Value& value, const Arguments& arguments) {
  const auto [case_sensitive, attribute] = arguments.bind("case_sensitive", "attribute");
  const List items = items_of(value);
  Value best;
  Value best_key;
  for (size_t i = 0; i < items.size(); ++i) {
    Value key = folded(attribute_of(items[i], attribute), case_sensitive);
    if (i > 0 && !(kLargest ? less(best_key, key) : less(key, best_key))) continue;
    best = items[i];
    best_key = std::move(key);
  }
  return best;
}

Value sum(const Value& value, const Arguments& arguments) {
  const auto [attribute, start] = arguments.bind("attribute", "start");
  Value total = start.value_or(0);
  for (const Value& item : items_of(value)) total = operate(Operator::add, total, attribute_of(item, attribute));
  return total;
}

Value batch(const Value& value, const Arguments& arguments) {
  const auto [count, fill] = arguments.bind("linecount", "fill_with");
  const int64_t size = count->as_index();
  if (size < 1) fail("a batch needs at least one item, not {}", size);
  const List items = items_of(value).as(List::Flavor::list);
  ListBuilder out;
  for (int64_t begin = 0; begin < std::ssize(items); begin += size) {
    List row = items.part(begin, begin + size);
    while (fill.has_value() && std::ssize(row) < size) row = row + List::tuple({*fill});
    out.add(row);
  }
  return out.list(kGenerator);
}

constexpr Builtin kSequenceFilters[] = {
    {"batch", batch},
    {"count", length},
    {"dictsort", dict_sort},
    {"first", end_item<0>},
    {"items", pairs},
    {"join", joined},
    {"last", end_item<-1>},
    {"length", length},
    {"list", to_list},
    {"map", mapped},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", selected<false, false>},
    {"rejectattr", selected<false, true>},
    {"reverse", reversed},
    {"select", selected<true, false>},
    {"selectattr", selected<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

std::span<const Builtin> sequence_filters() { return kSequenceFilters; }

}  // namespace miser::text::jinja
