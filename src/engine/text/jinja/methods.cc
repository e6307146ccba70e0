// The methods of dicts and lists.
#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/operators.h"

namespace miser::text::jinja {
namespace {

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind("key", "default");
  const Value* found = self.dict()->find(*key);
  return found != nullptr ? *found : fallback.value_or(None{});
}

Value items(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return pairs_of(*self.dict()).as(List::Flavor::view);
}

template <Value Dict::Entry::* kPart>
Value view(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  ListBuilder out;
  for (const Dict::Entry& entry : self.dict()->entries()) out.add(entry.*kPart);
  return out.list(List::Flavor::view);
}

Value copy(const Value& self, const Arguments& arguments) {
  arguments.expect_none();
  return self;
}

Value count_items(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.only("value");
  int64_t found = 0;
  for (const Value& item : items_of(self)) found += equal(item, wanted) ? 1 : 0;
  return found;
}

Value index(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.only("value");
  const List list = items_of(self);
  for (size_t i = 0; i < list.size(); ++i) {
    if (equal(list[i], wanted)) return i;
  }
  fail("the value is not in the list");
}

constexpr Builtin kDictMethods[] = {
    {"copy", copy},
    {"get", get},
    {"items", items},
    {"keys", view<&Dict::Entry::key>},
    {"values", view<&Dict::Entry::value>},
    {"clear", nullptr},
    {"pop", nullptr},
    {"popitem", nullptr},
    {"setdefault", nullptr},
    {"update", nullptr},
};

constexpr Builtin kListMethods[] = {
    {"copy", copy},      {"count", count_items}, {"index", index},    {"append", nullptr},
    {"clear", nullptr},  {"extend", nullptr},    {"insert", nullptr}, {"pop", nullptr},
    {"remove", nullptr}, {"reverse", nullptr},   {"sort", nullptr},
};

}  // namespace

const Builtin* find_method(const Value& object, std::string_view name) {
  if (object.dict() != nullptr) return find_in(kDictMethods, name);
  if (object.list() != nullptr) return find_in(kListMethods, name);
  return object.str() != nullptr ? find_in(string_methods(), name) : nullptr;
}

}  // namespace miser::text::jinja
