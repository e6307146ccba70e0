// The functions of jinja2 and those that transformers adds.
#include <array>
#include <ctime>

#include "engine/text/jinja/access.h"
#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/strings.h"

namespace miser::text::jinja {
namespace {

constexpr int64_t kLongestRaisedMessage = 1000;  // characters

Value range(const Value& /*self*/, const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const int64_t start = second.given() ? first->as_index() : 0;
  const int64_t stop = second.given() ? second->as_index() : first->as_index();
  const int64_t step = third.given() ? third->as_index() : 1;
  if (step == 0) fail("the step of a range cannot be zero");
  const int64_t count = (stop - start + step + (step > 0 ? -1 : 1)) / step;
  if (count > kMaxRangeItems) exceed(kMaxRangeItems, "items in a range");
  ListBuilder out;
  for (int64_t i = 0; i < count; ++i) out.add(start + i * step);
  return out.list(List::Flavor::range);
}

void fill(Dict& dict, const Arguments& arguments) {
  if (arguments.positional.size() > 1) fail("expected at most 1 argument, not {}", arguments.positional.size());
  for (const Value& source : arguments.positional) {
    for (const Value& entry : source.dict() != nullptr ? pairs_of(*source.dict()) : items_of(source)) {
      const List pair = items_of(entry);
      if (pair.size() != 2) fail("expected a key and a value, not {} items", pair.size());
      dict.set(pair[0], pair[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) dict.set(name, value);
}

Value make_dict(const Value& /*self*/, const Arguments& arguments) {
  auto dict = std::make_shared<Dict>();
  fill(*dict, arguments);
  return dict;
}

Value make_namespace(const Value& /*self*/, const Arguments& arguments) {
  Namespace* space = Namespace::create();
  fill(space->attributes, arguments);
  return space;
}

// A function that gives nothing when first called, and the separator from then on.
Value make_joiner(const Value& /*self*/, const Arguments& arguments) {
  const auto next = [](const Value& state, const Arguments& none) {
    none.expect_none();
    const List pair = items_of(state);
    Dict& calls = pair[0].space()->attributes;
    const bool is_first = calls.entries().empty();
    calls.set(Str(), true);
    return is_first ? Str() : pair[1];
  };
  return make_function("joiner", next,
                       List::tuple({Namespace::create(), arguments.bind("sep")[0].value_or(Str(", "))}));
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  const Str message = to_str(arguments.only("message"));
  throw Failure(Failure::Cause::raised,
                std::string(message.bytes(0, clamped_offset(message, kLongestRaisedMessage)).view()));
}

// One conversion at a time, so that each keeps the origin of its part of the pattern.
Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  StrBuilder out;
  for (Str rest = arguments.only("format").as_str(); !rest.empty();) {
    const size_t begin = find(rest.view(), "%");
    const size_t letter = begin == Str::npos ? begin : rest.view().find_first_not_of("-_0^#", begin + 1);
    if (letter == Str::npos) return out.add(rest).str();
    const size_t end = letter + clamped_offset(rest.bytes(letter), 1);
    spend(16 + end - begin);
    const std::string conversion(rest.bytes(begin, end).view());
    std::array<char, 128> text{};
    const size_t size = std::strftime(text.data(), text.size(), conversion.c_str(), &local);
    out.add(rest.bytes(0, begin)).add({text.data(), size}, std::max(rest.origin(begin), rest.origin(letter)));
    rest = rest.bytes(end);
  }
  return out.str();
}

constexpr Builtin kGlobals[] = {
    {"dict", make_dict},
    {"joiner", make_joiner},
    {"namespace", make_namespace},
    {"raise_exception", raise_exception},
    {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

const Builtin* find_global(std::string_view name) { return find_in(kGlobals, name); }

}  // namespace miser::text::jinja
