#pragma once

#include "loop/reassess/comparison.h"

// Draws conclusions from a comparison's checks.
namespace miser::reassess {

// Sets the verdict and the headline, and marks the changes that have no say in them, with a finding.
void give_verdict(Comparison& comparison);

// A latency that moves by this factor is worth a word, even if chance could explain it.
inline constexpr double kNotableRatio = 1.2;

// Warns of the largest such move, since "no change" must not read as "the same" where the runs are too noisy to tell.
void name_largest_doubt(Comparison& comparison, bool could_be_paired);

// Says what became of the first run's dominant cost, and what dominates the second.
void follow_costs(const RunPair& runs, Comparison& comparison);

}  // namespace miser::reassess
