#include "engine/text/jinja/access.h"

#include <algorithm>
#include <charconv>

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/loop.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"
#include "engine/text/jinja/unicode.h"

namespace miser::text::jinja {
namespace {

const List* indexable(const Value& value) {
  return value.is_list(List::Flavor::view) || value.is_list(List::Flavor::generator) ? nullptr : value.list();
}

Value item_at(const Value& object, int64_t index) {
  if (const List* items = indexable(object)) {
    const int64_t position = index < 0 ? index + std::ssize(*items) : index;
    if (position >= 0 && position < std::ssize(*items)) return (*items)[position];
  } else if (const Str* text = object.str()) {
    const size_t begin = text->offset(index);
    if (begin < text->size()) return text->bytes(begin, begin + character_at(text->view(), begin).bytes);
  }
  return Undefined{to_str(index), object.type_name()};
}

List slice_list(const List& items, const Value& start, const Value& stop, int64_t step) {
  const int64_t size = std::ssize(items);
  const int64_t least = step > 0 ? 0 : -1;
  const int64_t most = least + size;
  const auto position = [&](const Value& bound, int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    const int64_t index = bound.as_index();
    return std::clamp(index < 0 ? index + size : index, least, most);
  };
  const int64_t begin = position(start, step > 0 ? least : most);
  const int64_t end = position(stop, step > 0 ? most : least);
  if (step == 1) return items.part(begin, end);
  ListBuilder out;
  for (int64_t i = begin; step > 0 ? i < end : i > end; i += step) out.add(items[i]);
  return out.list(items.flavor());
}

Str slice_str(const Str& text, const Value& start, const Value& stop, int64_t step) {
  if (step != 1) return join(Str(), slice_list(items_of(text), start, stop, step));
  return text.bytes(start.is_none() ? 0 : clamped_offset(text, start.as_index()),
                    stop.is_none() ? text.size() : clamped_offset(text, stop.as_index()));
}

}  // namespace

Value get_attribute(const Value& object, const Str& name) {
  object.require_defined();
  if (object.loop() != nullptr) return Loop::attribute(object, name);
  if (const Builtin* method = find_method(object, name.view())) {
    if (method->run == nullptr)
      return Undefined{name, object.dict() != nullptr ? "a read-only dict" : "a read-only list"};
    return make_function(method->name, method->run, object);
  }
  const Dict* members = object.space() != nullptr ? &object.space()->attributes : object.dict();
  if (const Value* found = members != nullptr ? members->find(name.view()) : nullptr) return *found;
  return Undefined{name, object.type_name()};
}

Value get_item(const Value& object, const Value& key) {
  object.require_defined();
  if (const Dict* mapping = object.dict();
      mapping != nullptr && (key.depth() == 0 || key.is_list(List::Flavor::tuple))) {
    if (const Value* found = mapping->find(key)) return *found;
  }
  if (const Str* name = key.str()) return get_attribute(object, *name);
  return key.is_whole() ? item_at(object, key.as_index()) : Value();
}

Value get_path(const Value& object, const Value& path) {
  if (path.str() == nullptr) return get_item(object, path);
  Value reached = object;
  for (Str rest = *path.str();;) {
    const size_t dot = find(rest.view(), ".");
    const Str part = rest.bytes(0, dot);
    const std::string_view digits = part.view();
    uint32_t index = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), index);
    reached = get_item(reached, error == std::errc() && end == digits.end() ? Value(index) : Value(part));
    if (dot == Str::npos) return reached;
    rest = rest.bytes(dot + 1);
  }
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t stride = step.is_none() ? 1 : step.as_index();
  if (stride == 0) fail("the step of a slice cannot be zero");
  if (const Str* text = object.str()) return slice_str(*text, start, stop, stride);
  const List* items = indexable(object);
  if (items == nullptr) object.fail_expecting("a list or a string to slice");
  return Value(slice_list(*items, start, stop, stride)).from(object.origin());
}

List items_of(const Value& value) {
  if (const List* items = value.list()) return *items;
  ListBuilder out;
  if (const Dict* mapping = value.dict()) {
    for (const Dict::Entry& entry : mapping->entries()) out.add(entry.key);
  } else if (const Str* text = value.str()) {
    for (size_t begin = 0, end = 0; begin < text->size(); begin = end) {
      end = begin + character_at(text->view(), begin).bytes;
      out.add(text->bytes(begin, end));
    }
  } else if (value.undefined() == nullptr) {
    value.fail_expecting("something to iterate over");
  }
  return out.list();
}

List pairs_of(const Dict& dict) {
  ListBuilder out;
  for (const auto& [key, value] : dict.entries()) out.add(List::tuple({key, value}));
  return out.list();
}

size_t length_of(const Value& value) {
  if (const Str* text = value.str()) return text->length();
  if (const Dict* mapping = value.dict()) return mapping->entries().size();
  if (Loop* loop = value.loop()) return loop->length();
  if (value.list() != nullptr && !value.is_list(List::Flavor::generator)) return value.list()->size();
  if (value.undefined() == nullptr) value.fail_expecting("something with a length");
  return 0;
}

}  // namespace miser::text::jinja
