#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

// Taking an input apart.
namespace miser::fuzz {

inline constexpr std::string_view kSectionEnd = "\n---\n";

// Removes and returns what comes before `end`, or else all.
inline std::string_view take_until(std::string_view& input, std::string_view end) {
  const std::string_view front = input.substr(0, input.find(end));
  input.remove_prefix(std::min(input.size(), front.size() + end.size()));
  return front;
}

// Whatever a probe draws depends only on its input.
inline std::minstd_rand dice_for(std::string_view input) {
  return std::minstd_rand(std::hash<std::string_view>()(input));
}

enum class Cuts { anywhere, between_characters };

inline std::vector<std::string_view> pieces_of(std::string_view text, size_t longest, Cuts cuts = Cuts::anywhere) {
  std::minstd_rand dice = dice_for(text);
  std::vector<std::string_view> pieces;
  while (!text.empty()) {
    size_t size = std::min(text.size(), 1 + dice() % longest);
    while (cuts == Cuts::between_characters && size < text.size() && (text[size] & 0xC0) == 0x80) ++size;
    pieces.push_back(text.substr(0, size));
    text.remove_prefix(size);
  }
  return pieces;
}

}  // namespace miser::fuzz
