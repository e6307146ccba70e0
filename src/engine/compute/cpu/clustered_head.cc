#include "engine/compute/cpu/clustered_head.h"

#include <algorithm>
#include <array>

namespace miser::compute {
namespace {

// Scores that are not numbers still give different clusters.
void choose_best(std::span<const float> scores, std::span<int> best) {
  const auto active = static_cast<int>(best.size());
  for (int cluster = 0; cluster < std::ssize(scores); ++cluster) {
    int place = std::min(cluster, active);
    for (; place > 0 && scores[cluster] > scores[best[place - 1]]; --place) {
      if (place < active) best[place] = best[place - 1];
    }
    if (place < active) best[place] = cluster;
  }
}

}  // namespace

void ClusteredHeadOp::run(Activations blocks, base::ThreadPool& pool) const {
  const int size = matrix->outputs() / scores.width;
  const int64_t panels = matrix->panels(0) / scores.width;
  std::array<int, ClusteredHead::kMostActive> room{};
  const std::span chosen = std::span(room).first(active);
  for (int row = 0; row < rows; ++row) {
    choose_best({scores.row(row), static_cast<size_t>(scores.width)}, chosen);
    // All rows go through the first of `sorted`, so that the others never take memory.
    const PackedMatrix::Product product = {.in = in.from(row), .rows = 1, .out = sorted};
    matrix->round_row(0, product, 0, blocks);
    pool.parallel_for(active, [&](int64_t item) {
      for (int64_t i = 0; i < panels; ++i) matrix->multiply_panel(0, chosen[item] * panels + i, product, blocks);
    });
    float* const out = logits.row(row);
    std::fill_n(out, logits.width, ClusteredHead::kUnscored);
    for (const int cluster : chosen) {
      for (int i = cluster * size; i < (cluster + 1) * size; ++i) out[static_cast<int>(tokens[i])] = sorted.row(0)[i];
    }
  }
}

}  // namespace miser::compute
