#include "loop/measure/client/tensor_body.h"

#include <algorithm>

#include "core/api/sample_tensors.h"
#include "core/base/words.h"

namespace miser::measure {
namespace {

constexpr int64_t kOpenSize = 32;

Result<std::vector<api::Tensor>> stated_inputs(const Json& metadata) try {
  std::vector<api::Tensor> inputs;
  for (const Json& input : metadata.at("inputs")) {
    const std::optional<api::DataType> type = api::data_type_named(input.at("datatype").get<std::string>());
    if (!type) return invalid("the model has an input of the unknown type {}", base::excerpt(input["datatype"]));
    inputs.push_back({input.at("name"), *type, input.at("shape")});
  }
  return inputs;
} catch (const Json::exception&) {
  return failure(ErrorKind::unavailable, "the server has no metadata for this model at /v2/models/NAME; see --model");
}

}  // namespace

Result<TensorBody> tensor_body(const Json& metadata, const std::vector<std::string>& shapes) {
  MISER_ASSIGN(const std::vector<api::Tensor> stated, stated_inputs(metadata));
  MISER_ASSIGN(const api::Shapes chosen, api::parse_shapes(shapes));
  for (const auto& [name, shape] : chosen) {
    if (std::ranges::count(stated, name, &api::Tensor::name) > 0) continue;
    return failure(ErrorKind::usage, "--shape: the model has no input {}", base::excerpt(name));
  }
  MISER_ASSIGN(const std::vector<api::Tensor> inputs, api::sample_tensors(stated, chosen, kOpenSize, 1));
  Json header = {{"inputs", Json::array()}, {"parameters", {{"binary_data_output", true}}}};
  std::vector<std::string> words;
  for (const api::Tensor& input : inputs) {
    header["inputs"].push_back({{"name", input.name},
                                {"datatype", api::name_of(input.type)},
                                {"shape", input.shape},
                                {"parameters", {{"binary_data_size", input.data.size()}}}});
    words.push_back(input.name + " " + api::shape_text(input.shape));
  }
  TensorBody body = {base::to_text(header), 0, base::join(words, ", ")};
  body.header_length = body.bytes.size();
  for (const api::Tensor& input : inputs) body.bytes += input.data;
  return body;
}

}  // namespace miser::measure
