#include "loop/shrink/allocation.h"

namespace miser::shrink {

std::vector<weights::TensorType> types_for_width(int64_t cols) {
  using enum weights::TensorType;
  if (cols % weights::facts(q4_k).block_weights == 0) return {iq4_xs, q4_k, q5_k, q6_k, q8_0};
  return {iq4_nl, q5_0, q5_1, q8_0};
}

Allocation allocate(std::span<const Menu> menus, int64_t most_bytes, double enough_kl) {
  Allocation allocation;
  std::vector<const Choice*> chosen;
  for (const Menu& menu : menus) {
    chosen.push_back(&menu.front());
    allocation.bytes += menu.front().bytes;
    allocation.kl += menu.front().kl;
  }
  while (allocation.kl > enough_kl) {
    size_t matrix = 0;
    const Choice* best = nullptr;
    double best_reward = 0;
    for (size_t i = 0; i < menus.size(); ++i) {
      for (const Choice& choice : menus[i]) {
        const int64_t cost = choice.bytes - chosen[i]->bytes;
        if (cost <= 0 || cost > most_bytes - allocation.bytes) continue;
        const double reward = (chosen[i]->kl - choice.kl) / static_cast<double>(cost);
        if (reward > best_reward) std::tie(matrix, best, best_reward) = std::tuple(i, &choice, reward);
      }
    }
    if (best == nullptr) break;
    allocation.bytes += best->bytes - chosen[matrix]->bytes;
    allocation.kl += best->kl - chosen[matrix]->kl;
    chosen[matrix] = best;
  }
  for (const Choice* choice : chosen) allocation.types.push_back(choice->type);
  return allocation;
}

}  // namespace miser::shrink
