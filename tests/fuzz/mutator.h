#pragma once

#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "corpus.h"

namespace miser::fuzz {

// Changes an input at one place. Changes of single bytes nearly always break JSON, so where an input has any, whole
// values and members change too. The same dice give the same change on every machine.
class Mutator {
 public:
  explicit Mutator(const Corpus& donors);

  void change_bytes(std::string& input, std::minstd_rand& dice) const;
  bool change_json(std::string& input, std::minstd_rand& dice) const;  // false if it has none

 private:
  std::vector<std::string> texts_;
  std::vector<std::string> values_;
  std::vector<std::string> keys_;     // each with its colon
  std::vector<std::string> members_;  // keys with their values
};

}  // namespace miser::fuzz
