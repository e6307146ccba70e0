#pragma once

#include <array>

namespace miser::schedule {

// How often each kind of guessed token has been right. The engine keeps one for all sequences, and each sequence one
// of its own, which starts from the engine's and soon follows the sequence's task and temperature.
class Odds {
 public:
  static constexpr int kKinds = 64;

  // `prior` counts as a few tries.
  float chance(int kind, float prior) const {
    return (tallies_[kind].hits + kPriorTries * prior) / (tallies_[kind].tries + kPriorTries);
  }

  // Remembers about `memory` tries of each kind.
  void note(int kind, bool hit, float memory) {
    Tally& tally = tallies_[kind];
    const float kept = 1 - 1 / memory;
    tally = {tally.hits * kept + (hit ? 1.0F : 0.0F), tally.tries * kept + 1};
  }

 private:
  static constexpr float kPriorTries = 6;

  struct Tally {
    float hits = 0;
    float tries = 0;
  };
  std::array<Tally, kKinds> tallies_{};
};

}  // namespace miser::schedule
