#pragma once

#include <memory>
#include <span>

#include "core/api/draft_layers.h"
#include "core/api/step.h"
#include "core/base/result.h"
#include "engine/compute/backend.h"

namespace miser::model {

struct KvNeed;
struct Needs;
struct Network;

// Runs the blocks of any model on a back end: inputs, sublayers, head.
class Stack : public api::Executor, private api::PageMemory {
 public:
  explicit Stack(std::unique_ptr<compute::Backend> backend);
  ~Stack() override;

  // A model that needs an op which the back end lacks is refused before any weight is read.
  Status load_blocks(Network network);
  // After load_blocks(): what each block needs, those of any draft layers last, and whether steps must hold whole
  // sequences.
  std::span<const Needs> needs() const;
  bool needs_whole_sequences() const;
  // Then makes the caches and buffers. Unless sequences are whole, `limits` has a page group for each window. The
  // limits that follow from the blocks are filled in.
  Status allocate(api::ExecutorLimits limits, compute::KvType kv);

  const api::ExecutorLimits& limits() const override { return limits_; }
  void run(const api::StepPlan& plan, api::StepResult& result) override;

  // The logits behind the last step's `output`-th sample. `logits` holds limits().vocabulary values.
  void read_logits(int output, std::span<float> logits) const;

  // Null unless the network has a drafter. Then likewise the logits behind its last samples.
  api::DraftLayers* draft_layers();
  void read_draft_logits(int output, std::span<float> logits) const;

  compute::Backend& backend() { return *backend_; }

 private:
  struct Loaded;

  int64_t page_bytes(int group) const override;
  void export_page(int group, api::PageId page, std::span<std::byte> bytes) override;
  void import_page(int group, api::PageId page, std::span<const std::byte> bytes) override;
  void copy_pages(const api::StepPlan& plan);

  Status create_caches(compute::KvType kv);
  compute::KvShape kv_shape(const KvNeed& need, compute::KvType type) const;
  void check(const api::StepPlan& plan) const;
  const api::StepPlan& with_scratch_pages(const api::StepPlan& plan);
  void read_hidden_states(const api::StepPlan& plan, api::StepResult& result) const;

  std::unique_ptr<compute::Backend> backend_;
  std::unique_ptr<Loaded> loaded_;
  api::ExecutorLimits limits_;
};

}  // namespace miser::model
