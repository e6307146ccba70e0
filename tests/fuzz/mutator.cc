#include "mutator.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "input.h"

namespace miser::fuzz {
namespace {

constexpr std::string_view kEdgeValues =
    R"(0 1 2 -1 -0.0 0.5 1e-7 1e-320 255 65536 1000000000 2147483647 2147483648 -2147483649 4294967296 1e12 -1e12 )"
    R"(9007199254740993 9223372036854775807 -9223372036854775808 18446744073709551615 1e19 1e39 1e308 -1e308 null )"
    R"(true false "" "\u0020" "\u0000" "\n" "\"" "\\" "é" "😀" "0" [] {} [[]] [{}] [null] [""] {"":{}})";

// A JSON value within any text. A member of an object begins at `key`.
struct Place {
  size_t key, begin, end;
};

size_t end_of_scalar(std::string_view text, size_t at) {
  if (text[at] != '"') return std::min(text.find_first_of(",:]} \r\n", at), text.size());
  for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at) at += text[at] == '\\' ? 1 : 0;
  return std::min(at + 1, text.size());
}

// Only what is within brackets counts.
std::vector<Place> places_in(std::string_view text) {
  std::vector<Place> places, open;
  size_t key = std::string_view::npos;
  for (size_t at = 0; at < text.size();) {
    const unsigned char byte = text[at];
    Place place = {std::min(key, at), at, at + 1};
    if (byte == '{' || byte == '[') {
      open.push_back(place);
    } else if (!open.empty() && (byte == '}' || byte == ']')) {
      places.push_back({open.back().key, open.back().begin, at + 1});
      open.pop_back();
    } else if (!open.empty() && (byte == '"' || byte == '-' || std::isalnum(byte) != 0)) {
      place.end = end_of_scalar(text, at);
      if (text.substr(place.end).starts_with(':')) {
        key = std::exchange(at, place.end + 1);
        continue;
      }
      places.push_back(place);
    }
    if (byte != ' ') key = std::string_view::npos;
    at = place.end;
  }
  return places;
}

template <class T>
const T& one_of(const std::vector<T>& items, std::minstd_rand& dice) {
  return items[dice() % items.size()];
}

const std::string& edge_value(std::minstd_rand& dice) {
  static const std::vector<std::string> values = [] {
    std::vector<std::string> all;
    for (std::string_view rest = kEdgeValues; !rest.empty();) all.emplace_back(take_until(rest, " "));
    return all;
  }();
  return one_of(values, dice);
}

std::string some_of(const std::string& text, std::minstd_rand& dice) {
  const size_t begin = dice() % (text.size() + 1);
  return text.substr(begin, 1 + dice() % 40);
}

void erase_with_comma(std::string& input, const Place& place) {
  const bool has_next = place.end < input.size() && input[place.end] == ',';
  const size_t before = place.key == 0 ? std::string::npos : input.find_last_not_of(" \n", place.key - 1);
  const size_t begin = !has_next && before != std::string::npos && input[before] == ',' ? before : place.key;
  input.erase(begin, place.end + (has_next ? 1 : 0) - begin);
}

}  // namespace

Mutator::Mutator(const Corpus& donors) : values_{"0"}, keys_{R"("":)"}, members_{R"("":0)"} {
  for (const auto& [path, text] : donors) {
    texts_.push_back(text);
    for (const auto& [key, begin, end] : places_in(text)) {
      if (end - key > 500) continue;
      values_.push_back(text.substr(begin, end - begin));
      if (key == begin) continue;
      keys_.push_back(text.substr(key, begin - key));
      members_.push_back(text.substr(key, end - key));
    }
  }
}

void Mutator::change_bytes(std::string& input, std::minstd_rand& dice) const {
  const size_t at = dice() % (input.size() + 1);
  const size_t count = std::min<size_t>(input.size() - at, 1 + dice() % 8);
  switch (dice() % 8) {
    case 0:
      input.erase(at, count);
      break;
    case 1:
      input.resize(at);
      break;
    case 2:
      input.insert(at, some_of(input, dice));
      break;
    case 3:
      input.insert(at, some_of(one_of(texts_, dice), dice));
      break;
    case 4:
      input.replace(at, count, edge_value(dice));
      break;
    case 5:
      input.replace(at, count, count, dice() % 2 == 0 ? '\0' : '\xFF');
      break;
    default:
      input.replace(at, 1, 1, static_cast<char>(dice()));
  }
}

bool Mutator::change_json(std::string& input, std::minstd_rand& dice) const {
  const std::vector<Place> places = places_in(input);
  if (places.empty()) return false;
  const Place& place = one_of(places, dice);
  const auto& [key, begin, end] = place;
  const Place& other = one_of(places, dice);
  const std::string sibling = input.substr(other.begin, other.end - other.begin);
  const std::string& donated = one_of(key == begin ? values_ : members_, dice);
  switch (dice() % 10) {
    case 0:
      erase_with_comma(input, place);
      break;
    case 1:
      input.insert(key, input.substr(key, end - key) + ",");
      break;
    case 2:
      input.replace(begin, end - begin, sibling);
      break;
    case 3:
      input.replace(begin, end - begin, one_of(values_, dice));
      break;
    case 4:
      key == begin ? input.replace(begin, end - begin, donated) : input.replace(key, begin - key, one_of(keys_, dice));
      break;
    case 5:
    case 6:
      input.insert(end, "," + donated);
      break;
    default:
      input.replace(begin, end - begin, edge_value(dice));
  }
  return true;
}

}  // namespace miser::fuzz
