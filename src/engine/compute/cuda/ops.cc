#include "engine/compute/cuda/ops.h"

#include <algorithm>
#include <utility>

namespace miser::compute::cuda {
namespace {

// Up to these many rows, miser's own kernel multiplies. cuBLAS reads floats where they lie, but codes would first have
// to be written out and read again, which costs eight times the bytes of 4-bit weights.
constexpr int kFewRowsOfFloats = 8;
constexpr int kFewRowsOfCodes = 64;

Columns part_of(Columns columns, int first, int width) {
  return {columns.data + first, columns.stride, width, columns.capacity};
}

bool is_few(const DeviceMatrix::Run& run, const Extent& extent) {
  return extent.rows <= (run.weights.format.is_float() ? kFewRowsOfFloats : kFewRowsOfCodes);
}

class Launching {
 public:
  explicit Launching(const OpLauncher& launcher) : launcher_(launcher) {}

  template <class Kernel>
  Status operator()(const Kernel& op) const {
    return kernel(op, launcher_.extent_of(op.set));
  }

  Status operator()(const Attend& op) const { return kernel(op, launcher_.extent_of(op.set), launcher_.splits); }

  Status operator()(const Sample& op) const {
    return kernel(op, launcher_.outputs, SampleRoom{launcher_.work, launcher_.results});
  }

  Status operator()(const KeepRows& op) const {
    return launcher_.outputs.rows == launcher_.all.rows ? Status() : kernel(op, launcher_.outputs);
  }

  Status operator()(const Linear& op) const {
    const Extent& extent = launcher_.extent_of(op.set);
    if (extent.rows == 0) return {};
    const DeviceMatrix& matrix = *op.matrix;
    if (!op.is_staged) MISER_TRY(kernel(Stage{op.set, op.in, op.staged_in}, extent));
    if (!matrix.gated) return multiply(op, op.store, op.out, extent);
    if (matrix.runs.size() == 1 && is_few(matrix.runs[0], extent)) {
      return kernel(Multiply{op.set, matrix.runs[0].weights, op.staged_in, nullptr, Store::gate, op.activation, op.out,
                             op.staged},
                    extent);
    }
    const int up = padded(matrix.outputs, kTileRows);
    const Columns both = {launcher_.work, 2 * up, matrix.rows(), op.out.capacity};
    MISER_TRY(multiply(op, Store::assign, both, extent));
    return kernel(Gate{op.set, part_of(both, 0, matrix.outputs), op.activation, part_of(both, up, matrix.outputs),
                       op.out, op.staged},
                  extent);
  }

 private:
  template <class Kernel, class... Room>
  static Status kernel(const Kernel& op, const Extent& extent, Room... room) {
    return extent.rows == 0 ? Status() : checked(enqueue(op, extent, room...), "launching a kernel");
  }

  Status multiply(const Linear& op, Store store, Columns all_out, const Extent& extent) const {
    Staged in = op.staged_in;
    for (const DeviceMatrix::Run& run : op.matrix->runs) {
      if (const bool is_f16 = run.weights.format.coding == Coding::f16; std::exchange(in.is_f16, is_f16) != is_f16)
        MISER_TRY(kernel(Stage{op.set, op.in, in}, extent));
      const Columns out = part_of(all_out, run.first_row, run.rows);
      const float* const bias = op.bias == nullptr ? nullptr : op.bias + run.first_row;
      if (is_few(run, extent)) {
        MISER_TRY(kernel(Multiply{op.set, run.weights, in, bias, store, op.activation, out}, extent));
        continue;
      }
      MISER_TRY(multiply_many(run, in, store, out, extent));
      if (bias != nullptr) MISER_TRY(kernel(Add{op.set, {const_cast<float*>(bias), 0, run.rows}, {}, out}, extent));
    }
    return {};
  }

  // In a graph, it also works on the rows between the step's and the graph's, which nothing reads.
  Status multiply_many(const DeviceMatrix::Run& run, Staged in, Store store, Columns out, const Extent& extent) const {
    Product product = {in.is_f16,
                       run.rows,
                       std::min(extent.rows, out.capacity),
                       in.stride,
                       run.weights.data,
                       run.weights.strips() * kStripColumns,
                       in.data,
                       in.stride,
                       out.data,
                       static_cast<int>(out.stride),
                       store == Store::add};
    if (run.weights.format.is_float()) return launcher_.device.multiply(product);
    product.weights = launcher_.expanded;
    for (int first = 0; first < run.rows; first += kExpandedRows) {
      Weights slice = run.weights;
      slice.data += first / kTileRows * slice.tile_bytes();
      product.outputs = std::min(kExpandedRows, run.rows - first);
      product.out = out.data + first;
      MISER_TRY(kernel(Expand{slice, parts_of(product.outputs, kTileRows), launcher_.expanded}, extent));
      MISER_TRY(launcher_.device.multiply(product));
    }
    return {};
  }

  const OpLauncher& launcher_;
};

struct Costing {
  const StepHead* head;
  const api::StepPlan& plan;

  int rows_of(const RowSet* set, const api::SequenceStep& sequence) const {
    return set == &head->all ? sequence.rows() : sequence.outputs;
  }

  OpCost operator()(const Linear& op) const {
    int64_t rows = 0;
    for (const api::SequenceStep& sequence : plan.sequences) rows += rows_of(op.set, sequence);
    const int64_t outputs = int64_t{op.matrix->outputs} * (op.matrix->gated ? 2 : 1);
    OpCost cost = {.op = op.store == Store::gate  ? "gated linear"
                         : op.store == Store::add ? "linear and add"
                                                  : "linear",
                   .multiply_adds = rows * outputs * op.matrix->inputs()};
    for (const DeviceMatrix::Run& run : op.matrix->runs) cost.bytes += rows > 0 ? run.memory.size() : 0;
    return cost;
  }

  OpCost operator()(const Attend& op) const {
    OpCost cost = {"attention"};
    for (const api::SequenceStep& sequence : plan.sequences) {
      const int64_t end = std::ssize(sequence.tokens);
      const int64_t window = op.window == 0 ? end : op.window;
      const int rows = rows_of(op.set, sequence);
      if (rows > 0) cost.bytes += std::min(end, window + rows - 1) * 2 * op.pages.page_elements() / api::kPageTokens;
      for (int back = 0; back < rows; ++back) cost.multiply_adds += 2 * std::min(end - back, window) * op.out.width;
    }
    return cost;
  }

  OpCost operator()(const Embed& /*op*/) const { return {"embedding"}; }
  OpCost operator()(const Normalize& /*op*/) const { return {"norm"}; }
  OpCost operator()(const Rotate& /*op*/) const { return {"rotate and store"}; }
  OpCost operator()(const KeepRows& /*op*/) const { return {"keep output rows"}; }
  OpCost operator()(const Sample& /*op*/) const { return {"sampling"}; }
  OpCost operator()(const auto& /*op*/) const { return {"add and gate"}; }
};

}  // namespace

Status OpLauncher::enqueue(const Op& op) const { return std::visit(Launching(*this), op); }

OpCost cost_of(const Op& op, const StepHead* head, const api::StepPlan& plan) {
  return std::visit(Costing{head, plan}, op);
}

}  // namespace miser::compute::cuda
