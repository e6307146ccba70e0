#pragma once

#include <span>
#include <vector>

#include "engine/compute/backend.h"
#include "engine/compute/cpu/kernels.h"
#include "engine/compute/cpu/workspace.h"

namespace miser::compute {

// Weights in the panels of layout.h.
class PackedMatrix {
 public:
  struct Product {
    FloatRows in;
    int rows = 0;
    const float* bias = nullptr;
    PanelStore::Mode mode = PanelStore::Mode::assign;
    FloatRows out;
    Activation activation = Activation::silu;  // of a gated matrix
  };

  // A panel's sums for this many tokens stay in the first-level cache, and its weights are read once for all of them.
  static constexpr int kChunkTokens = 128;

  // A gated matrix has the two parts gate and up.
  static Result<PackedMatrix> pack(std::span<const WeightSource> parts, bool gated, const Kernels& kernels,
                                   base::Arena& arena, base::ThreadPool& pool);

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  bool gated() const { return gated_; }
  int64_t bytes() const;

  // Only for a matrix of one part.
  void read_row(int row, float* out) const;
  bool rounds_activations() const { return runs_[0].type->quantize != nullptr; }

  // `blocks` has room for every row of the input. Given `only` some panels of a matrix of one part, it leaves the other
  // outputs as they are.
  void multiply(const Product& product, Activations blocks, base::ThreadPool& pool,
                std::span<const int> only = {}) const;
  int panel_rows() const { return 2 * kernels_->lanes; }

  // The pieces of multiply(), for a chunk of at most kChunkTokens rows. Each run is of one type, and needs the one
  // before it finished. Its rows are all rounded, into `blocks`, before any of its panels is multiplied.
  int runs() const { return static_cast<int>(runs_.size()); }
  int64_t panels(int run) const { return std::ssize(runs_[run].panels); }
  Activations blocks_from(Activations blocks, int64_t row) const;
  void round_row(int run, const Product& chunk, int row, Activations blocks) const;
  void multiply_panel(int run, int64_t index, const Product& chunk, Activations blocks) const;

 private:
  // The outputs of a panel.
  struct Place {
    int first_output = 0;
    int width = 0;
  };

  // Consecutive panels of one type, which take the same activations.
  struct Run {
    const TypeKernels* type = nullptr;
    std::byte* data = nullptr;
    int64_t panel_bytes = 0;
    std::vector<Place> panels;
  };

  Panel panel(const Run& run, int64_t index) const { return {run.data, std::ssize(run.panels), index, inputs_}; }

  void round_columns(int run, const Product& chunk, int row, Activations blocks, int first, int count) const;
  Status add_run(std::span<const WeightSource> parts, base::Arena& arena, base::ThreadPool& pool);

  const Kernels* kernels_ = nullptr;
  int inputs_ = 0;
  int outputs_ = 0;
  bool gated_ = false;
  std::vector<Run> runs_;
};

}  // namespace miser::compute
