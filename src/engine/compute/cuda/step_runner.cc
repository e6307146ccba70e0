#include "engine/compute/cuda/step_runner.h"

#include <algorithm>
#include <bit>

namespace miser::compute::cuda {
namespace {

constexpr int kAttendingWarps = 8;        // that a multiprocessor has the registers for
constexpr int64_t kSpareBytes = 1 << 20;  // for biases and bans

bool overlaps_kernels(const Gpu& device) { return device.properties().major >= 9; }

int splitting_warps(const Gpu& device) { return kAttendingWarps * device.properties().multiProcessorCount; }

}  // namespace

Status StepRunner::reserve(const Sizes& sizes) {
  captured_.clear();
  most_rows_ = sizes.rows;
  // Every page's id and tokens once, and a mask for every logit.
  const int64_t lists = sizes.pages * 4 * (api::kMaxPageGroups + api::kPageTokens) + sizes.buffer_floats / 4;
  MISER_TRY(data_.reserve(sizes.rows, lists + kSpareBytes));
  for (Memory& stage : stages_) MISER_TRY(stage.reserve(int64_t{2} * sizes.rows * padded(sizes.inputs, kStagedRun)));
  MISER_TRY(expanded_.reserve(2 * sizes.expanded_weights));
  MISER_TRY(work_.reserve(4 * SampleRoom::kFloatsPerLogit * sizes.buffer_floats));
  MISER_TRY(splits_.reserve(int64_t{4} * SplitRoom::kFloatsPerWarp * splitting_warps(device_)));
  MISER_TRY(results_.reserve(sizes.rows * int64_t{sizeof(Drawn)}));
  return fetched_.reserve(results_.size());
}

Status StepRunner::run(const api::StepPlan& plan, std::span<const Op> ops, std::vector<OpCost>* costs,
                       api::StepResult& result) {
  const Sample* const sample = ops.empty() ? nullptr : std::get_if<Sample>(&ops.back());
  MISER_TRY(data_.write(plan, sample == nullptr ? 0 : sample->logits.width));
  MISER_TRY(data_.send(device_));
  const StepHead& counts = data_.counts();
  const int rows = counts.all.count;
  if (costs != nullptr) {
    MISER_TRY(enqueue_timed(ops));
  } else if (rows > 0 && rows == counts.outputs.count && rows <= 1 << (kGraphs - 1)) {
    if (!std::ranges::equal(ops, captured_)) MISER_TRY(capture_graphs(ops));
    MISER_CUDA(cudaGraphLaunch(graphs_[std::bit_width(rows - 1U)].get(), device_.stream()));
  } else {
    MISER_TRY(enqueue(ops, extent_of(counts.all), extent_of(counts.outputs)));
  }

  result.outputs.resize(sample == nullptr ? 0 : counts.outputs.count);
  if (!result.outputs.empty()) {
    MISER_CUDA(cudaMemcpyAsync(fetched_.data(), results_.data(), result.outputs.size() * sizeof(Drawn),
                               cudaMemcpyDeviceToHost, device_.stream()));
  }
  MISER_TRY(device_.wait());
  for (const Drawn* drawn = fetched_.data<Drawn>(); api::Sampled & sampled : result.outputs) {
    sampled = {.chosen = drawn->chosen, .top_count = drawn->top_count, .rank = drawn->rank};
    std::copy_n((drawn++)->top, sampled.top_count, sampled.top.begin());
  }
  return costs == nullptr ? Status() : add_costs(plan, ops, *costs);
}

OpLauncher StepRunner::launcher(const Extent& all, const Extent& outputs) const {
  return {device_,
          head(),
          all,
          outputs,
          expanded_.data<uint16_t>(),
          work_.data<float>(),
          {splits_.data<float>(), splitting_warps(device_)},
          results_.data<Drawn>()};
}

Extent StepRunner::extent_of(const RowSet& set) const {
  Extent extent = {device_.stream(), overlaps_kernels(device_), set.count};
  std::ranges::copy(set.tile_counts, extent.tiles);
  return extent;
}

Status StepRunner::enqueue(std::span<const Op> ops, const Extent& all, const Extent& outputs) const {
  const OpLauncher own = launcher(all, outputs);
  for (const Op& op : ops) MISER_TRY(own.enqueue(op));
  return {};
}

// All at once, so that the engine's warming up pays for them, and no request does.
Status StepRunner::capture_graphs(std::span<const Op> ops) {
  for (int index = 0; index < kGraphs && (1 << index) / 2 < most_rows_; ++index) {
    Extent extent = {device_.stream(), overlaps_kernels(device_), 1 << index};
    std::ranges::fill(extent.tiles, extent.rows);
    // Relaxed, since cuBLAS may load a kernel on its first use, and other models' threads go on working.
    MISER_CUDA(cudaStreamBeginCapture(device_.stream(), cudaStreamCaptureModeRelaxed));
    MISER_TRY(enqueue(ops, extent, extent));
    cudaGraph_t graph = nullptr;
    MISER_CUDA(cudaStreamEndCapture(device_.stream(), &graph));
    const Owned<cudaGraph_t, cudaGraphDestroy> captured(graph);
    cudaGraphExec_t ready = nullptr;
    MISER_CUDA(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    graphs_[index].reset(ready);
    MISER_CUDA(cudaGraphUpload(ready, device_.stream()));
  }
  captured_.assign(ops.begin(), ops.end());
  return {};
}

Status StepRunner::enqueue_timed(std::span<const Op> ops) {
  while (events_.size() <= ops.size()) {
    MISER_ASSIGN(Event event, create_event());
    events_.push_back(std::move(event));
  }
  const OpLauncher own = launcher(extent_of(data_.counts().all), extent_of(data_.counts().outputs));
  for (size_t i = 0; i <= ops.size(); ++i) {
    MISER_CUDA(cudaEventRecord(events_[i].get(), device_.stream()));
    if (i < ops.size()) MISER_TRY(own.enqueue(ops[i]));
  }
  return {};
}

Status StepRunner::add_costs(const api::StepPlan& plan, std::span<const Op> ops, std::vector<OpCost>& costs) const {
  for (size_t i = 0; i < ops.size(); ++i) {
    OpCost cost = cost_of(ops[i], head(), plan);
    MISER_ASSIGN(const double seconds, seconds_between(events_[i], events_[i + 1]));
    cost.time = std::chrono::duration_cast<base::Duration>(std::chrono::duration<double>(seconds));
    add_cost(cost, costs);
  }
  return {};
}

}  // namespace miser::compute::cuda
