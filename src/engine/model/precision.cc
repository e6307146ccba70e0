#include "engine/model/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "engine/weights/quantize.h"

namespace miser::model {
namespace {

using compute::WeightSource;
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

void choose_types(std::optional<TensorType> wanted, Parameters& parameters) {
  if (!wanted) return;
  const std::vector<WeightSource*> matrices = parameters.matrices();
  if (std::ranges::any_of(matrices, [](const WeightSource* matrix) { return is_quantized(matrix->type); })) {
    if (const std::string types = list_types(matrices); types != facts(*wanted).name) {
      parameters.notes.push_back(fmt::format("the file is quantised already ({}), so --quant does not apply", types));
    }
    return;
  }

  // By width, the type that it cannot have, and the type that it has.
  std::map<std::tuple<int64_t, TensorType, TensorType>, std::vector<std::string_view>> forced;
  for (WeightSource* matrix : matrices) {
    const TensorType aim = matrix == &parameters.head() ? head_type(*wanted) : *wanted;
    matrix->type = weights::running_type(matrix->tensor, aim);
    if (matrix->type == aim) continue;
    auto& roles = forced[{matrix->tensor.cols, aim, matrix->type}];
    const std::string_view own = role(matrix->tensor.name);
    if (std::ranges::find(roles, own) == roles.end()) roles.push_back(own);
  }
  if (head_type(*wanted) != *wanted) {
    parameters.notes.push_back(fmt::format("the output head, {}, is kept at {} for quality",
                                           role(parameters.head().tensor.name), facts(parameters.head().type).name));
  }
  for (const auto& [cause, roles] : forced) {
    const auto [width, aim, type] = cause;
    parameters.notes.push_back(fmt::format("{} in place of {} for {}: a width of {} is not a multiple of {}",
                                           facts(type).name, facts(aim).name, fmt::join(roles, ", "), width,
                                           facts(aim).block_weights));
  }
}

std::string list_types(std::span<WeightSource* const> matrices) {
  std::map<TensorType, int64_t> counts;
  for (const WeightSource* matrix : matrices) counts[matrix->type] += matrix->tensor.rows * matrix->tensor.cols;
  std::multimap<int64_t, std::string_view, std::greater<>> ranked;
  for (const auto& [type, count] : counts) ranked.emplace(count, facts(type).name);
  std::string list;
  for (const auto& [count, name] : ranked) list.append(list.empty() ? "" : "+").append(name);
  return list;
}

int64_t running_bytes(const WeightSource& matrix) {
  return matrix.tensor.rows * weights::row_bytes(matrix.type, matrix.tensor.cols);
}

}  // namespace miser::model
