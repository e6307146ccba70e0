#include "serving/wire/encoding_request.h"

#include <limits>

#include "serving/wire/field.h"
#include "serving/wire/openai_request.h"

namespace miser::wire {
namespace {

constexpr int kAnyCount = std::numeric_limits<int>::max();

api::EncoderInput read_encoder_input(Field& input, EncodingRoute route) {
  const Json& value = input.value();
  if (value.is_string()) return {input.text().value_or("")};
  if (route == EncodingRoute::classify && value.is_array() && value.size() == 2 && value[0].is_string()) {
    std::vector<Field> pair = input.items(2);
    return {pair[0].text().value_or(""), pair[1].text()};
  }
  if (!value.is_array() || value.empty()) input.expected("a string or an array of token ids");
  return {.tokens = input.tokens()};
}

void read_inputs(Field input, EncodingCall& call) {
  const Json& value = input.value();
  const bool is_one = !value.is_array() || value.empty() || value.front().is_number();
  for (Field& each : is_one ? std::vector{input} : input.items(kMaxEncoderInputs)) {
    call.encoding.inputs.push_back(read_encoder_input(each, call.form.route));
  }
}

void read_documents(Field& body, EncodingCall& call) {
  const std::string query = body.require("query").text().value_or("");
  Field documents = body.require("documents");
  call.encoding.field = "documents";
  call.form.top_n = body.take("top_n").integer(0, kAnyCount);
  if (call.form.top_n == 0) call.form.top_n.reset();
  const bool returns = body.take("return_documents").boolean().value_or(true);
  if (documents.value().empty()) documents.expected("an array of at least one document");
  if (query.size() * documents.value().size() > kMaxRerankBytes) {
    return documents.reject(fmt::format("times the query's size would pass {} bytes", kMaxRerankBytes));
  }
  for (Field& document : documents.items(kMaxEncoderInputs)) {
    std::string text = (document.value().is_object() ? document.require("text").text() : document.text()).value_or("");
    if (returns) call.form.documents.push_back(text);
    call.encoding.inputs.push_back({query, std::move(text)});
  }
  body.take("max_tokens_per_doc").unsupported("this limit; use truncate_prompt_tokens");
  body.take("rank_fields").unsupported("ranking by other fields than text");
}

}  // namespace

Result<EncodingCall> parse_encoding(EncodingRoute route, std::string_view body, base::TimePoint received) {
  Status problem;
  Field fields = read_body(body, problem);
  EncodingCall call = {.model = fields.take("model").text(), .encoding = {.received = received}, .form = {route}};
  api::Encoding& encoding = call.encoding;
  route == EncodingRoute::rerank ? read_documents(fields, call) : read_inputs(fields.require("input"), call);
  if (route == EncodingRoute::embeddings) {
    call.form.base64 = fields.take("encoding_format").one_of({"float", "base64"}) == "base64";
    encoding.dimensions = fields.take("dimensions").integer(1, kAnyCount);
  }
  encoding.truncate = fields.take("truncate").boolean();
  if (const auto most = fields.take("truncate_prompt_tokens").integer(-1, kAnyCount)) {
    encoding.truncate = true;
    if (*most >= 0) encoding.most_tokens = most;
  }
  const Haste haste = read_haste(fields);
  encoding.tier = haste.tier.value_or(api::Tier::standard);
  encoding.deadline = haste.deadline;
  encoding.timeout = haste.timeout;
  MISER_TRY(problem);
  return call;
}

}  // namespace miser::wire
