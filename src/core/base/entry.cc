#include "core/base/entry.h"

#include <algorithm>
#include <span>

#include "core/base/words.h"

namespace miser::base {

Result<Entry> Entry::parse(std::string_view text, std::initializer_list<std::string_view> names) {
  std::string spaced(text);
  std::ranges::replace(spaced, '\t', ' ');
  const std::vector<std::string> words = split(spaced, ' ');
  if (words.empty()) return failure(ErrorKind::usage, "it is empty");
  const std::vector<std::string> known(names.begin(), names.end());
  Entry entry;
  entry.head_ = words.front();
  for (size_t i = 1; i < words.size(); ++i) {
    const size_t equals = words[i].find('=');
    std::string name = words[i].substr(0, equals);
    std::ranges::replace(name, '_', '-');
    if (equals == std::string::npos || std::ranges::count(known, name) == 0) {
      return failure(ErrorKind::usage, "word {} must be NAME=VALUE, without spaces, where NAME is one of {}{}", i + 1,
                     join(known, ", "), suggestion(name, known));
    }
    if (equals + 1 == words[i].size()) return failure(ErrorKind::usage, "{} has no value", name);
    if (!entry.options_.emplace(name, words[i].substr(equals + 1)).second)
      return failure(ErrorKind::usage, "{} is given twice", name);
  }
  return entry;
}

std::string Entry::text(std::string_view name) const {
  const auto found = options_.find(name);
  return found == options_.end() ? "" : found->second;
}

std::vector<std::string> Entry::words(std::string_view name) const {
  std::string list = text(name);
  std::ranges::replace(list, ',', '|');
  return split(list, '|');
}

Result<std::optional<int>> Entry::count(std::string_view name) const {
  const std::optional<int> number = parse_number<int>(text(name));
  if (has(name) && !(number > 0)) return wrong(name, "a whole number above 0");
  return number;
}

Error Entry::wrong(std::string_view name, std::string_view expected) const {
  return failure(ErrorKind::usage, "{} must be {}, not \"{}\"", name, expected, text(name));
}

}  // namespace miser::base
