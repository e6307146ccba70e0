#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/model/block.h"
#include "engine/weights/tensor.h"

namespace miser::model {

// A model's blocks in the order that they run. Their matrices are views into a TensorSet.
struct Network {
  Config config;
  std::vector<std::unique_ptr<Block>> inputs;  // from the tokens to the residual; the first is the embedding
  std::vector<std::unique_ptr<Block>> sublayers;
  std::unique_ptr<Head> head;
  // Its draft layers, if any, which are not among its blocks() and matrices(). They start with a draft_input().
  std::unique_ptr<Network> drafter;

  std::vector<float> rope_frequencies;  // of the global RoPE
  int64_t parameter_count = 0;
  std::vector<std::string> notes;

  void add_input(std::unique_ptr<Block> block) { inputs.push_back(std::move(block)); }
  void add(std::unique_ptr<Block> block) { sublayers.push_back(std::move(block)); }

  std::vector<Block*> blocks() const;
  // Those whose type can be chosen: the sublayers', then the inputs', then the head's.
  std::vector<Parameter*> matrices() const;
  Parameter& embedding() const { return *inputs.front()->matrices().front(); }
  // The one that makes the logits, which may be the embedding. Null if the model pools.
  Parameter* output_matrix() const;

  Network clone() const;
  Loader loader(compute::Backend& backend) const;
};

// Sets the type that each matrix runs in under `--quant wanted`, and notes where that is another.
void choose_types(std::optional<weights::TensorType> wanted, Network& network);

// Such as "q4_k+q6_k": the type with the most weights comes first.
std::string list_types(std::span<Parameter* const> matrices);

// In the type that it runs in.
int64_t running_bytes(const Parameter& matrix);

}  // namespace miser::model
