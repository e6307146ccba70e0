#pragma once

#include "engine/compute/cpu/packed_matrix.h"

namespace miser::compute {

// As Backend::clustered_head. Each part of a matrix starts a panel, so a cluster is a run of whole panels.
struct ClusteredHeadOp {
  int rows;
  FloatRows in;
  FloatRows scores;
  const PackedMatrix* matrix;
  const float* tokens;
  int active;
  FloatRows sorted;
  FloatRows logits;

  void run(Activations blocks, base::ThreadPool& pool) const;
};

}  // namespace miser::compute
