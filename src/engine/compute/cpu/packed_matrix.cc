#include "engine/compute/cpu/packed_matrix.h"

#include <algorithm>

#include "engine/weights/blocks.h"
#include "engine/weights/quantize.h"

namespace miser::compute {
namespace {

constexpr int kMostPanelRows = 32;
constexpr int64_t kLargestSide = int64_t{1} << 24;

// Packs rows of a file's tensors, quantising them on the way if asked to.
class RowPacker {
 public:
  RowPacker(const TypeKernels& type, int cols)
      : type_(type), floats_(cols), blocks_(weights::row_bytes(type.type, cols)) {}

  void pack(const weights::Tensor& tensor, int64_t first, int count, int first_lane, const Panel& panel) {
    for (int i = 0; i < count; ++i) {
      const std::byte* row = tensor.row(first + i);
      if (tensor.type != type_.type) {
        weights::dequantize(tensor.type, row, floats_);
        weights::quantize(type_.type, floats_, blocks_.data());
        row = blocks_.data();
      }
      type_.pack(row, panel, first_lane + i);
    }
  }

 private:
  const TypeKernels& type_;
  std::vector<float> floats_;
  std::vector<std::byte> blocks_;
};

}  // namespace

Result<PackedMatrix> PackedMatrix::pack(std::span<const WeightSource> parts, bool gated, const Kernels& kernels,
                                        base::Arena& arena, base::ThreadPool& pool) {
  for (const auto& [tensor, type] : parts) {
    MISER_CHECK(tensor.cols == parts[0].tensor.cols && tensor.cols % weights::facts(type).block_weights == 0);
    if (tensor.rows > kLargestSide || tensor.cols > kLargestSide) {
      return invalid("tensor {} has a side of more than {}", tensor.name, kLargestSide);
    }
  }
  PackedMatrix matrix;
  matrix.kernels_ = &kernels;
  matrix.inputs_ = static_cast<int>(parts[0].tensor.cols);
  matrix.gated_ = gated;
  while (!parts.empty()) {
    const auto other = std::find_if(parts.begin(), parts.end(), [&](auto& part) { return part.type != parts[0].type; });
    MISER_TRY(matrix.add_run({parts.begin(), other}, arena, pool));
    parts = {other, parts.end()};
  }
  return matrix;
}

Status PackedMatrix::add_run(std::span<const WeightSource> parts, base::Arena& arena, base::ThreadPool& pool) {
  Run& run = runs_.emplace_back();
  run.type = std::find_if(kernels_->types, kernels_->types + kTypeCount,
                          [&](const TypeKernels& type) { return type.type == parts[0].type; });
  MISER_CHECK(run.type != kernels_->types + kTypeCount);
  const int lanes = kernels_->lanes;
  run.panel_bytes = int64_t{inputs_} / run.type->group * run.type->group_bytes * 2 * lanes;

  struct Origin {
    const WeightSource* part;
    int64_t first_row;
  };
  std::vector<Origin> origins;
  const bool paired = gated_ && parts.size() == 2;
  const int height = paired ? lanes : 2 * lanes;
  if (gated_) outputs_ = 0;
  for (const WeightSource& part : paired ? parts.first(1) : parts) {
    for (int64_t row = 0; row < part.tensor.rows; row += height) {
      origins.push_back({&part, row});
      run.panels.push_back({outputs_, static_cast<int>(std::min<int64_t>(height, part.tensor.rows - row))});
      outputs_ += run.panels.back().width;
    }
  }
  const auto panels = static_cast<int64_t>(run.panels.size());
  MISER_ASSIGN(run.data, arena.allocate<std::byte>(panels * run.panel_bytes + int64_t{kStreamGaps} * kStreamGap));

  std::vector<RowPacker> packers(pool.threads(), RowPacker(*run.type, inputs_));
  // The file's pages are dropped after each slice, so that memory never holds much of the model twice.
  const int64_t slice = divide_up(int64_t{16} << 20, run.panel_bytes);
  for (int64_t first = 0; first < panels; first += slice) {
    pool.parallel_for(std::min(slice, panels - first), [&](int64_t item, int thread) {
      const auto [part, row] = origins[first + item];
      for (int half = 0; half < (paired ? 2 : 1); ++half) {
        packers[thread].pack(part[half].tensor, row, run.panels[first + item].width, half * lanes,
                             panel(run, first + item));
      }
    });
    for (const WeightSource& part : parts) {
      if (part.tensor.file != nullptr) part.tensor.file->release(part.tensor.bytes);
    }
  }
  return {};
}

int64_t PackedMatrix::bytes() const {
  int64_t total = 0;
  for (const Run& run : runs_) total += run.panel_bytes * static_cast<int64_t>(run.panels.size());
  return total;
}

void PackedMatrix::read_row(int row, float* out) const {
  MISER_CHECK(runs_.size() == 1 && !gated_ && row >= 0 && row < outputs_);
  const Run& run = runs_[0];
  run.type->unpack(panel(run, row / panel_rows()), row % panel_rows(), out);
}

void PackedMatrix::multiply(const Product& product, Activations blocks, base::ThreadPool& pool,
                            std::span<const int> only) const {
  MISER_CHECK(only.empty() || (runs() == 1 && !gated_));
  const int64_t chunks = divide_up(product.rows, kChunkTokens);
  const auto chunk_size = static_cast<int>(divide_up(product.rows, chunks));
  const auto chunk_from = [&](int first) {
    return Product{product.in.from(first),
                   std::min(chunk_size, product.rows - first),
                   product.bias,
                   product.mode,
                   product.out.from(first),
                   product.activation};
  };
  for (int run = 0; run < runs(); ++run) {
    if (runs_[run].type->quantize != nullptr) {
      // A wide row is rounded in pieces, so that one token's rounding is not all left to one thread.
      const int pieces = product.rows < pool.threads() ? static_cast<int>(divide_up(inputs_, kItemFloats)) : 1;
      const int columns = pieces > 1 ? kItemFloats : inputs_;
      for_rows(pool, int64_t{product.rows} * pieces, columns, [&](int item) {
        const int row = item / pieces;
        const int first = row - row % chunk_size;
        const int column = item % pieces * columns;
        round_columns(run, chunk_from(first), row - first, blocks_from(blocks, first), column,
                      std::min(columns, inputs_ - column));
      });
    }
    const int64_t count = only.empty() ? panels(run) : std::ssize(only);
    pool.parallel_for(chunks * count, [&](int64_t item) {
      const int first = static_cast<int>(item / count) * chunk_size;
      const int64_t index = only.empty() ? item % count : only[item % count];
      multiply_panel(run, index, chunk_from(first), blocks_from(blocks, first));
    });
  }
}

Activations PackedMatrix::blocks_from(Activations blocks, int64_t row) const {
  const int64_t index = row * (inputs_ / kBlock);
  return {blocks.codes + index * kernels_->code_bytes, blocks.terms + index};
}

void PackedMatrix::round_row(int run, const Product& chunk, int row, Activations blocks) const {
  if (runs_[run].type->quantize != nullptr) round_columns(run, chunk, row, blocks, 0, inputs_);
}

void PackedMatrix::round_columns(int run, const Product& chunk, int row, Activations blocks, int first,
                                 int count) const {
  const int64_t block = int64_t{first} / kBlock * chunk.rows + row;
  runs_[run].type->quantize(chunk.in.row(row) + first, count,
                            {blocks.codes + block * kernels_->code_bytes, blocks.terms + block}, chunk.rows);
}

void PackedMatrix::multiply_panel(int run, int64_t index, const Product& chunk, Activations blocks) const {
  // Gate and up rows of two types cannot share panels.
  const bool apart = gated_ && runs() == 2;
  const PanelStore::Mode mode = !apart     ? chunk.mode
                                : run == 0 ? PanelStore::Mode::assign
                                           : PanelStore::Mode::gate_by_out;
  const Place place = runs_[run].panels[index];
  alignas(64) float sums[kChunkTokens * kMostPanelRows];
  runs_[run].type->multiply({panel(runs_[run], index), chunk.rows, blocks, chunk.in.data, chunk.in.stride, sums});
  kernels_->store_panel({mode, sums, chunk.rows, place.width,
                         chunk.bias == nullptr ? nullptr : chunk.bias + place.first_output,
                         chunk.out.data + place.first_output, chunk.out.stride, chunk.activation});
}

}  // namespace miser::compute
