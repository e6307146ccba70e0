#include "loop/shrink/output.h"

#include <algorithm>
#include <map>

#include "engine/weights/gguf_writer.h"
#include "loop/shrink/calibration.h"

namespace miser::shrink {
namespace {

using weights::TensorType;

// Above this, the errors of a teacher in q8_0 would be a noticeable part of the result's.
constexpr double kMostBitsForFastTeacher = 6;

// general.file_type, by the type with the most weights.
int file_type(model::Parameters& parameters) {
  using enum TensorType;
  std::map<TensorType, int64_t> counts;
  for (const auto* matrix : parameters.matrices()) counts[matrix->type] += matrix->tensor.rows * matrix->tensor.cols;
  const std::map<TensorType, int> codes = {{q4_0, 2},  {q8_0, 7},  {q5_0, 8},    {q5_1, 9},   {q4_k, 14},
                                           {q5_k, 16}, {q6_k, 18}, {iq4_nl, 25}, {iq4_xs, 30}};
  return codes.at(std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })->first);
}

// With the types that they will have, and no bytes.
model::Parameters planned(const Original& original, std::span<const TensorType> types) {
  model::Parameters parameters = original.parameters;
  for (size_t i = 0; compute::WeightSource * matrix : parameters.matrices()) {
    matrix->type = types[i++];
    matrix->tensor.bytes = {};
  }
  return parameters;
}

weights::GgufWriter lay_out(const Original& original, model::Parameters parameters) {
  weights::GgufMetadata metadata = original.form.metadata;
  metadata.set_count("general.file_type", file_type(parameters));
  metadata.set_count("general.quantization_version", 2);
  metadata.set_text("general.quantized_by", "miser");
  std::vector<weights::Tensor> tensors;
  for (const auto& named : original.form.tensors_around_layers(parameters)) tensors.push_back(named.tensor);
  for (const auto [layer, half] : places_of(original.config)) {
    for (const auto& named : original.form.tensors_of(parameters.layers[layer], layer, half))
      tensors.push_back(named.tensor);
  }
  return {metadata, tensors};
}

}  // namespace

int64_t output_bytes(const Original& original, std::span<const TensorType> types) {
  return lay_out(original, planned(original, types)).file_bytes();
}

Status write_output(const Original& original, std::span<const TensorType> types, const Samples& samples,
                    base::NewFile& file, const Workshop& workshop) {
  model::Parameters parameters = planned(original, types);
  weights::GgufWriter writer = lay_out(original, parameters);
  const auto write = [&](const std::vector<model::GgufTensor>& tensors) -> Status {
    for (const model::GgufTensor& named : tensors) MISER_TRY(writer.write(named.tensor, file));
    return {};
  };
  const double bits = 8 * static_cast<double>(writer.file_bytes()) / static_cast<double>(parameters.count);
  Calibration calibration(original, samples, {bits < kMostBitsForFastTeacher ? TensorType::q8_0 : TensorType::f32},
                          workshop);

  const std::vector<Place> places = places_of(original.config);
  for (int64_t done = 0; const Place place : places) {
    const size_t count = parameters.layers[place.layer].matrices(place.half).size();
    MISER_ASSIGN(const HalfWeights half, calibration.round_half(place, types.first(count)));
    MISER_TRY(write(original.form.tensors_of(half.parameters(count, {}), place.layer, place.half)));
    types = types.subspan(count);
    MISER_TRY(workshop.progress("rounding", ++done, std::ssize(places)));
  }

  MISER_ASSIGN(const Rounded head, calibration.round_head(types.back()));
  parameters.head().tensor = head.tensor();
  Rounded embedding;
  if (parameters.own_head) {
    embedding = round_matrix(original.parameters.embedding.tensor, types.front(),
                             Curvature::flat(original.config.width), workshop.algebra);
    parameters.embedding.tensor = embedding.tensor();
  }
  MISER_TRY(write(original.form.tensors_around_layers(parameters)));
  return writer.finish(file);
}

}  // namespace miser::shrink
