#include "engine/model/network.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <tuple>
#include "engine/weights/quantize.h"

namespace miser::model {
namespace {

using weights::facts;
using weights::TensorType;

// An error in the head goes straight into a logit, so published files keep it at six bits or more.
TensorType head_type(TensorType wanted) {
  return weights::row_bytes(wanted, 256) < weights::row_bytes(TensorType::q6_k, 256) ? TensorType::q6_k : wanted;
}

// "q_proj" of "model.layers.0.self_attn.q_proj.weight".
std::string_view role(std::string_view name) {
  if (name.ends_with(".weight")) name = name.substr(0, name.rfind('.'));
  return name.substr(name.rfind('.') + 1);
}

}  // namespace

std::vector<Block*> Network::blocks() const {
  std::vector<Block*> all;
  for (const auto* list : {&inputs, &sublayers}) {
    for (const std::unique_ptr<Block>& block : *list) all.push_back(block.get());
  }
  all.push_back(head.get());
  return all;
}

std::vector<Parameter*> Network::matrices() const {
  std::vector<Block*> ordered = blocks();
  std::rotate(ordered.begin(), ordered.begin() + std::ssize(inputs), ordered.end() - 1);
  std::vector<Parameter*> all;
  for (Block* block : ordered) std::ranges::copy(block->matrices(), std::back_inserter(all));
  return all;
}

Parameter* Network::output_matrix() const {
  Parameter* const own = head->output_matrix();
  return own == nullptr || *own ? own : &embedding();
}

Network Network::clone() const {
  Network copy = {.config = config,
                  .head = std::unique_ptr<Head>(static_cast<Head*>(head->clone().release())),
                  .rope_frequencies = rope_frequencies,
                  .parameter_count = parameter_count,
                  .notes = notes};
  for (const std::unique_ptr<Block>& block : inputs) copy.add_input(block->clone());
  for (const std::unique_ptr<Block>& block : sublayers) copy.add(block->clone());
  if (drafter) copy.drafter = std::make_unique<Network>(drafter->clone());
  return copy;
}

Loader Network::loader(compute::Backend& backend) const {
  return {.backend = backend,
          .norm_epsilon = config.norm_epsilon,
          .ropes = {{{backend.load_vector(rope_frequencies), config.rope.magnitude},
                     {backend.load_vector(config.local_rope.frequencies), config.local_rope.magnitude},
                     {backend.load_vector({})}}}};
}

void choose_types(std::optional<TensorType> wanted, Network& network) {
  if (!wanted) return;
  const std::vector<Parameter*> matrices = network.matrices();
  if (std::ranges::any_of(matrices, [](const Parameter* matrix) { return is_quantized(matrix->type); })) {
    if (const std::string types = list_types(matrices); types != facts(*wanted).name) {
      network.notes.push_back(fmt::format("the file is quantised already ({}), so --quant does not apply", types));
    }
    return;
  }

  // By width, the type that it cannot have, and the type that it has.
  std::map<std::tuple<int64_t, TensorType, TensorType>, std::vector<std::string_view>> forced;
  for (Parameter* matrix : matrices) {
    const TensorType aim = matrix == network.output_matrix() ? head_type(*wanted) : *wanted;
    matrix->type = weights::running_type(matrix->parts.front(), aim);
    if (matrix->type == aim) continue;
    auto& roles = forced[{matrix->cols(), aim, matrix->type}];
    const std::string_view own = role(matrix->name());
    if (std::ranges::find(roles, own) == roles.end()) roles.push_back(own);
  }
  if (const Parameter* head = network.output_matrix(); head != nullptr && head_type(*wanted) != *wanted) {
    network.notes.push_back(
        fmt::format("the output head, {}, is kept at {} for quality", role(head->name()), facts(head->type).name));
  }
  for (const auto& [cause, roles] : forced) {
    const auto [width, aim, type] = cause;
    network.notes.push_back(fmt::format("{} in place of {} for {}: a width of {} is not a multiple of {}",
                                        facts(type).name, facts(aim).name, fmt::join(roles, ", "), width,
                                        facts(aim).block_weights));
  }
}

std::string list_types(std::span<Parameter* const> matrices) {
  std::map<TensorType, int64_t> counts;
  for (const Parameter* matrix : matrices) counts[matrix->type] += matrix->rows() * matrix->cols();
  std::multimap<int64_t, std::string_view, std::greater<>> ranked;
  for (const auto& [type, count] : counts) ranked.emplace(count, facts(type).name);
  std::string list;
  for (const auto& [count, name] : ranked) list.append(list.empty() ? "" : "+").append(name);
  return list;
}

int64_t running_bytes(const Parameter& matrix) {
  return matrix.rows() * weights::row_bytes(matrix.type, matrix.cols());
}

}  // namespace miser::model
