#pragma once

#include "loop/tune/lab/experiment.h"

namespace miser::tune {

// Below this, an untuned accuracy has too little to lose to guard anything.
inline constexpr double kLeastAccuracy = 0.1;

// Asks both configs the slice's questions, greedily and at no particular rate. Every answer goes into the journal,
// and is never asked for twice.
Result<Quality> compare_quality(const Config& untuned, const Config& config, const Slice& slice,
                                const Experiment& experiment);

// Spares the exam those questions that a run has already had answered in the same way.
Status keep_scores(const Trial& trial, const api::ModelCard& model, const Experiment& experiment);

}  // namespace miser::tune
