#include "loop/shrink/shrink.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <map>
#include <span>
#include <vector>

#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/machine.h"
#include "core/base/words.h"
#include "engine/model/network.h"
#include "engine/weights/gguf_writer.h"
#include "loop/shrink/allocation.h"
#include "loop/shrink/calibration.h"
#include "loop/shrink/original.h"
#include "loop/shrink/samples.h"

namespace miser::shrink {
namespace {

using weights::TensorType;

// Above this, the errors of a teacher in q8_0 would be a noticeable part of the result's.
constexpr double kMostBitsForFastTeacher = 6;

// general.file_type, by the type with the most weights.
int file_type(const model::Network& network) {
  using enum TensorType;
  std::map<TensorType, int64_t> counts;
  for (const auto* matrix : network.matrices()) counts[matrix->type] += matrix->rows() * matrix->cols();
  const std::map<TensorType, int> codes = {{q4_0, 2},  {q8_0, 7},  {q5_0, 8},    {q5_1, 9},   {q4_k, 14},
                                           {q5_k, 16}, {q6_k, 18}, {iq4_nl, 25}, {iq4_xs, 30}};
  return codes.at(std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })->first);
}

// With the types that its matrices will have.
model::Network planned(const Original& original, std::span<const TensorType> types) {
  model::Network network = original.network.clone();
  for (size_t i = 0; model::Parameter * matrix : network.matrices()) matrix->type = types[i++];
  return network;
}

// Without its bytes. All but the quantised matrices are written as floats.
weights::Tensor gguf_entry(const model::Parameter& parameter) {
  return {.name = parameter.gguf_name,
          .type = parameter.is_quantizable() ? parameter.type : TensorType::f32,
          .rows = parameter.rows(),
          .cols = parameter.cols(),
          .matrices = parameter.experts};
}

weights::Tensor gguf_vector(const std::string& name, std::span<const float> values) {
  return {.name = name, .rows = 1, .cols = std::ssize(values), .bytes = std::as_bytes(values)};
}

std::vector<model::Parameter*> draft_parameters(const model::Network& network) {
  std::vector<model::Parameter*> all;
  if (!network.drafter) return all;
  for (model::Block* block : network.drafter->blocks()) std::ranges::copy(block->parameters(), std::back_inserter(all));
  return all;
}

weights::GgufWriter lay_out(const Original& original, const model::Network& network) {
  weights::GgufMetadata metadata = original.metadata;
  metadata.set_count("general.file_type", file_type(network));
  metadata.set_count("general.quantization_version", 2);
  metadata.set_text("general.quantized_by", "miser");
  std::vector<weights::Tensor> tensors;
  for (model::Block* block : network.blocks()) {
    for (const model::Parameter* parameter : block->parameters()) tensors.push_back(gguf_entry(*parameter));
  }
  for (const model::Parameter* parameter : draft_parameters(network)) tensors.push_back(gguf_entry(*parameter));
  for (const auto& [name, values] : original.rope_tensors) tensors.push_back(gguf_vector(name, values));
  return {metadata, tensors};
}

// A matrix must view its rounded bytes.
Status write_parameter(const model::Parameter& parameter, weights::GgufWriter& writer, base::NewFile& file) {
  weights::Tensor tensor = gguf_entry(parameter);
  const std::vector<float> values = parameter.is_quantizable() ? std::vector<float>() : parameter.to_floats();
  tensor.bytes = parameter.is_quantizable() ? parameter.source().tensor.bytes : std::as_bytes(std::span(values));
  return writer.write(tensor, file);
}

// The size of the file. `types` has one for each of Network::matrices().
int64_t output_bytes(const Original& original, std::span<const TensorType> types) {
  return lay_out(original, planned(original, types)).file_bytes();
}

// Rounds the model on `samples`, and writes each sublayer as soon as it is done.
Status write_output(const Original& original, std::span<const TensorType> types, const Samples& samples,
                    base::NewFile& file, const ComputeContext& context) {
  const model::Network network = planned(original, types);
  weights::GgufWriter writer = lay_out(original, network);
  const double bits = 8 * static_cast<double>(writer.file_bytes()) / static_cast<double>(network.parameter_count);
  const TensorType teacher = bits < kMostBitsForFastTeacher ? TensorType::q8_0 : TensorType::f32;
  MISER_ASSIGN(Calibration calibration, Calibration::start(original, samples, {.teacher = teacher}, context));

  for (int64_t i = 0; i < std::ssize(network.sublayers); ++i) {
    const size_t count = network.sublayers[i]->matrices().size();
    MISER_ASSIGN(const BlockWeights block, calibration.round_sublayer(i, types.first(count)));
    const std::unique_ptr<model::Block> rounded = block.as_rounded();
    for (const model::Parameter* parameter : rounded->parameters())
      MISER_TRY(write_parameter(*parameter, writer, file));
    types = types.subspan(count);
    MISER_TRY(context.progress("rounding", i + 1, std::ssize(network.sublayers)));
  }

  std::vector<model::Block*> around = {network.head.get()};
  for (const auto& input : network.inputs) around.push_back(input.get());
  for (model::Block* block : around) {
    for (model::Parameter* parameter : block->parameters()) {
      Rounded rounded;
      if (parameter == network.output_matrix()) {
        MISER_ASSIGN(rounded, calibration.round_head(parameter->type));
      } else if (parameter->is_quantizable()) {
        rounded = round_uncalibrated(parameter->source().tensor, parameter->type, context.algebra);
      }
      if (parameter->is_quantizable()) parameter->view(rounded.tensor(), rounded.type);
      MISER_TRY(write_parameter(*parameter, writer, file));
    }
  }
  for (model::Parameter* parameter : draft_parameters(network)) {
    Rounded rounded;
    if (parameter->is_quantizable()) {
      parameter->assign(parameter->to_floats());  // experts may be in several parts
      rounded = round_uncalibrated(parameter->source().tensor, kDraftLayerType, context.algebra);
      parameter->view(rounded.tensor(), rounded.type);
    }
    MISER_TRY(write_parameter(*parameter, writer, file));
  }
  for (const auto& [name, values] : original.rope_tensors) MISER_TRY(writer.write(gguf_vector(name, values), file));
  return writer.finish(file);
}

using Types = std::vector<TensorType>;

constexpr int64_t kAnyBytes = std::numeric_limits<int64_t>::max();

// A file is written for this share of --max-kl, and one that uses less than the second share is tried smaller.
constexpr double kAimedShare = 0.9;
constexpr double kWastefulShare = 0.7;
constexpr int kAimedAttempts = 3;  // if all of them miss, every matrix gets q8_0

// The same types as --quant gives at load.
Types uniform_types(const Original& original, TensorType wanted, std::vector<std::string>& notes) {
  model::Network network = original.network.clone();
  network.notes.clear();
  for (model::Parameter* matrix : network.matrices()) matrix->type = matrix->parts.front().type = TensorType::f32;
  model::choose_types(wanted, network);
  notes = network.notes;
  Types types;
  for (const model::Parameter* matrix : network.matrices()) types.push_back(matrix->type);
  return types;
}

Types smallest_types(const Original& original) {
  Types types;
  for (const auto* matrix : original.network.matrices()) types.push_back(types_for_width(matrix->cols()).front());
  return types;
}

// In floats: the samples' residuals twice, and their per-layer inputs; a sublayer's matrices, and one of them three
// times more; the moments of its inputs, and their factor.
int64_t working_bytes(const model::Network& network, int64_t tokens) {
  int64_t per_token = 0;
  int64_t per_sublayer = 0;
  for (const auto& block : network.sublayers) {
    per_token = std::max<int64_t>(per_token, block->needs().per_layer_inputs);
    int64_t all = 0;
    int64_t most = 0;
    for (const model::Parameter* matrix : block->matrices()) {
      all += matrix->rows() * matrix->cols();
      most = std::max(most, (3 * matrix->rows() + 2 * matrix->cols()) * matrix->cols());
    }
    per_sublayer = std::max(per_sublayer, all + most);
  }
  return 4 * (tokens * (int64_t{2} * network.config.width + per_token) + per_sublayer);
}

// A file's KL divergence, as the allocation estimated it and as it was measured.
struct KlEstimate {
  double expected = 0;
  double measured = 0;
};

struct Attempts {
  const Original& original;
  const Samples& calibration;
  QualityCheck& check;
  const std::string& path;
  const ComputeContext& context;

  Result<Shrunk> with(const Types& types) const {
    Shrunk shrunk = {.types = types, .bytes = output_bytes(original, types)};
    MISER_ASSIGN(shrunk.file, base::NewFile::create(path));
    MISER_TRY(write_output(original, types, calibration, *shrunk.file, context));
    MISER_ASSIGN(const auto model, check.load(shrunk.file->temporary_path(), std::nullopt));
    MISER_ASSIGN(shrunk.quality, check.measure(*model));
    return shrunk;
  }

  // The allocation's divergence is only an estimate. Each file shows how it relates to what is measured.
  Result<Shrunk> within(double most_kl, std::span<const TypeOptions> all_options) const {
    std::optional<Shrunk> passed;
    std::optional<KlEstimate> below;
    std::optional<KlEstimate> above;
    double expected = kAimedShare * most_kl;
    for (int attempt = 1;; ++attempt) {
      const Allocation allocation = allocate(all_options, kAnyBytes, attempt > kAimedAttempts ? 0 : expected);
      if (passed && allocation.bytes >= passed->bytes) return *std::move(passed);
      MISER_ASSIGN(Shrunk shrunk, with(allocation.types));
      const double kl = shrunk.quality.divergence->kl.value;
      base::log("attempt {}: {} has a KL divergence of {:.4f}", attempt, base::format_bytes(shrunk.bytes), kl);
      if (kl <= most_kl) {
        below = {allocation.kl, kl};
        passed = std::move(shrunk);
      } else {
        above = {allocation.kl, kl};
      }
      if (passed && (below->measured >= kWastefulShare * most_kl || attempt >= kAimedAttempts))
        return *std::move(passed);
      if (!passed && allocation.types == allocate(all_options, kAnyBytes, 0).types) {
        return failure(ErrorKind::missed,
                       "even q8_0 has a KL divergence of {:.3g}, above --max-kl {}; nothing was written", kl, most_kl);
      }
      const double aim = kAimedShare * most_kl;
      // Rounded activations add a part that no type removes, so each further miss moves the estimate more.
      expected = below && above ? std::lerp(below->expected, above->expected,
                                            (aim - below->measured) / (above->measured - below->measured))
                                : allocation.kl * std::pow(aim / kl, attempt);
    }
  }
};

}  // namespace

Status check_feasible(const Original& original, const Goal& goal, const std::string& path, int64_t calibration_tokens) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::exists(path, error) && !fs::is_regular_file(path, error))
    return failure(ErrorKind::usage, "{} is not a regular file", path);
  MISER_ASSIGN(const auto file, base::NewFile::create(path));

  std::vector<std::string> notes;
  const int64_t least =
      output_bytes(original, goal.type ? uniform_types(original, *goal.type, notes) : smallest_types(original));
  if (goal.bytes && *goal.bytes < least) {
    return failure(ErrorKind::usage, "--size {} is too small: with 4 bits throughout, the file has {} bytes ({})",
                   *goal.bytes, least, base::format_bytes(least));
  }
  const int64_t most = output_bytes(original, uniform_types(original, TensorType::q8_0, notes));
  const int64_t bytes = std::min(goal.bytes.value_or(least), most);
  if (const uintmax_t free = fs::space(file->temporary_path(), error).available; std::cmp_less(free, bytes)) {
    return invalid("{} needs {}, but its disk has {} free", path, base::format_bytes(bytes),
                   base::format_bytes(static_cast<int64_t>(free)));
  }
  const int64_t needed = std::max(bytes, working_bytes(original.network, calibration_tokens));
  if (const int64_t available = base::available_memory(); needed > available) {
    return invalid("shrinking this model on {} calibration tokens needs about {} of memory, but {} are available",
                   calibration_tokens, base::format_bytes(needed), base::format_bytes(available));
  }
  return {};
}

Result<Shrunk> shrink(const Original& original, const Goal& goal, const Samples& calibration, QualityCheck& check,
                      const std::string& path, const ComputeContext& context) {
  const Attempts attempts = {
      .original = original, .calibration = calibration, .check = check, .path = path, .context = context};
  if (goal.type) {
    std::vector<std::string> notes;
    MISER_ASSIGN(Shrunk shrunk, attempts.with(uniform_types(original, *goal.type, notes)));
    shrunk.notes = notes;
    return shrunk;
  }
  MISER_ASSIGN(const std::vector<TypeOptions> all_options, measure_sensitivity(original, calibration, context));
  if (goal.kl) return attempts.within(*goal.kl, all_options);
  const Allocation smallest = allocate(all_options, 0, 0);
  const int64_t overhead = output_bytes(original, smallest.types) - smallest.bytes;
  return attempts.with(allocate(all_options, *goal.bytes - overhead, 0).types);
}

}  // namespace miser::shrink
