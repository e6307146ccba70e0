#include "serving/policy/bm25.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <unordered_map>

#include "serving/policy/terms.h"

namespace miser::policy {
namespace {

constexpr double kSaturation = 1.2;     // k1
constexpr double kLengthWeight = 0.75;  // b

struct TermHash {
  using is_transparent = void;
  size_t operator()(std::u32string_view term) const { return std::hash<std::u32string_view>()(term); }
};

struct Counted {
  double length = 0;
  std::map<size_t, int> matches;  // by the term's number in the query
};

}  // namespace

std::vector<double> bm25(std::string_view query, std::span<const std::string_view> documents) {
  std::unordered_map<std::u32string, size_t, TermHash, std::equal_to<>> numbers;
  for_each_term(query, [&](std::u32string_view term) { numbers.emplace(term, numbers.size()); });

  std::vector<Counted> counted(documents.size());
  std::vector<int> holders(numbers.size());
  double all_lengths = 0;
  for (size_t i = 0; i < documents.size(); ++i) {
    for_each_term(documents[i], [&](std::u32string_view term) {
      ++counted[i].length;
      const auto found = numbers.find(term);
      if (found != numbers.end() && counted[i].matches[found->second]++ == 0) ++holders[found->second];
    });
    all_lengths += counted[i].length;
  }

  const auto count = static_cast<double>(documents.size());
  std::vector<double> scores(documents.size());
  for (size_t i = 0; i < documents.size(); ++i) {
    for (const auto& [term, times] : counted[i].matches) {
      const double rarity = std::log(1 + (count - holders[term] + 0.5) / (holders[term] + 0.5));
      const double relative_length = counted[i].length * count / all_lengths;
      scores[i] += rarity * times / (times + kSaturation * (1 - kLengthWeight + kLengthWeight * relative_length));
    }
  }
  return scores;
}

}  // namespace miser::policy
