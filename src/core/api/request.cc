#include "core/api/request.h"

namespace miser::api {
namespace {

void count_bytes(const Json& value, size_t enough, size_t& bytes) {
  constexpr size_t kBytesPerValue = 16;
  bytes += kBytesPerValue;
  if (value.is_string()) bytes += value.get_ref<const std::string&>().size();
  if (!value.is_structured()) return;
  for (auto item = value.begin(); item != value.end() && bytes < enough; ++item) {
    if (value.is_object()) bytes += item.key().size();
    count_bytes(*item, enough, bytes);
  }
}

}  // namespace

size_t request_bytes(const Request& request, size_t enough) {
  size_t bytes = request.prediction.size() + request.sampling.logit_bias.size() * sizeof(TokenBias);
  if (const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt)) bytes += tokens->size();
  if (const auto* text = std::get_if<std::string>(&request.prompt)) bytes += text->size();
  if (const auto* chat = std::get_if<Chat>(&request.prompt)) {
    for (const Json* part : {&chat->messages, &chat->tools, &chat->template_options, &chat->documents}) {
      count_bytes(*part, enough, bytes);
    }
  }
  for (const Json* part : {&request.unknown, &request.labels}) count_bytes(*part, enough, bytes);
  if (request.output.schema) count_bytes(*request.output.schema, enough, bytes);
  for (const std::string& choice : request.output.choices) bytes += choice.size();
  return bytes;
}

}  // namespace miser::api
