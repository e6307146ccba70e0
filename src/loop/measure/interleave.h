#pragma once

#include <array>
#include <functional>

#include "loop/measure/measure.h"

// Measures two endpoints on the same prompts. They take turns, a block of conversations at a time, so that a machine
// whose speed drifts slows both alike, and they never compete for it.
namespace miser::measure {

// By default there are at least this many blocks, if the requests allow it.
inline constexpr int64_t kFewestBlocks = 8;

// In requests: four for each client, or those of three seconds.
int64_t usual_block(const Load& load);

// measure() for the first (0) or the second (1) endpoint.
using MeasureSide = std::function<Result<run::Run>(int side, const Plan&, Workload&, const Watcher&)>;

// Each endpoint gets the whole plan, whose load is neither a sweep nor a ramp. A block has whole conversations, and at
// least `block` requests. Each run has its blocks as one phase, without the other's turns. When one run stops, both do.
// The phase of an open loop is `unsustained` if a queue grew within its blocks.
Result<std::array<run::Run, 2>> interleave(const MeasureSide& measure_side, const Plan& plan, int64_t block,
                                           Workload& workload, const Watcher& watcher = {});

}  // namespace miser::measure
