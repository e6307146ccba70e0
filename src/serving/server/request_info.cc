#include "serving/server/request_info.h"

#include "serving/policy/context/messages.h"

namespace miser::server {
namespace {

run::PromptShape shape_of(const api::Chat& chat) {
  run::PromptShape shape;
  for (const Json& message : chat.messages) {
    int64_t& part = policy::is_instruction(message)      ? shape.system
                    : policy::role_of(message) == "tool" ? shape.documents
                    : &message == &chat.messages.back()  ? shape.question
                                                         : shape.history;
    part += std::ssize(policy::content_of(message));
  }
  for (const Json& document : chat.documents)
    shape.documents += std::ssize(document["text"].get_ref<const std::string&>());
  if (!chat.tools.empty()) shape.tools = std::ssize(base::to_text(chat.tools));
  return shape;
}

// Counts a list's items, even if it is so large that the parser left it as text.
int64_t items_in(const Json& list) {
  if (!list.is_binary()) return std::ssize(list);
  const std::string_view text = base::opaque_text(list);
  int64_t items = 1;
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    const char c = text[at];
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == '[' || c == '{') ++depth;
    if (c == ']' || c == '}') --depth;
    if (c == ',' && depth == 1) ++items;
  }
  return items;
}

}  // namespace

RequestInfo request_info(const net::IncomingRequest& request, std::string_view route, std::string_view operation,
                         std::shared_ptr<const api::Account> account) {
  const auto header = [&](std::string_view name) {
    constexpr size_t kLongestTraceHeader = 512;
    const std::string* const value = request.header(name);
    return value != nullptr && value->size() <= kLongestTraceHeader ? *value : "";
  };
  return {.route = route,
          .received = request.received,
          .tenant = account ? account->tenant : 0,
          .account = std::move(account),
          .operation = operation,
          .traceparent = header("traceparent"),
          .tracestate = header("tracestate")};
}

void describe(const wire::GenerationCall& call, RequestInfo& info) {
  const api::Request& request = call.requests.front();
  info.max_tokens = request.max_tokens;
  info.only_prefills = request.only_prefills();
  info.temperature = request.sampling.temperature;
  info.stream = call.form.stream;
  if (const auto* chat = std::get_if<api::Chat>(&request.prompt)) info.prompt = shape_of(*chat);
  if (const auto* text = std::get_if<std::string>(&request.prompt)) info.prompt.question = std::ssize(*text);
  if (!info.counts_tokens()) return;
  info.demand.max_tokens = request.max_tokens;
  for (const api::Request& each : call.requests) {
    info.demand.prompt += policy::estimated_prompt_tokens(each);
    info.demand.choices += each.choices;
  }
}

void describe(const api::Encoding& encoding, RequestInfo& info) {
  if (!info.counts_tokens()) return;
  info.demand.prompt = 0;
  for (const api::EncoderInput& input : encoding.inputs) {
    const int64_t bytes = std::ssize(input.text) + (input.second ? std::ssize(*input.second) : 0);
    info.demand.prompt += std::max<int64_t>(api::estimated_tokens(bytes) + std::ssize(input.tokens), 1);
  }
}

void describe(const api::Inference& inference, RequestInfo& info) {
  constexpr int64_t kTensorBytesPerToken = 1024;
  int64_t bytes = 0;
  for (const api::Tensor& input : inference.inputs) bytes += std::ssize(input.data);
  info.demand.prompt = std::max<int64_t>((bytes + kTensorBytesPerToken - 1) / kTensorBytesPerToken, 1);
}

int64_t relayed_tokens(const Json& body, size_t body_bytes) {
  auto bytes = static_cast<int64_t>(body_bytes);
  // A reranker reads the query again with each document.
  const Json* query = base::member(body, "query");
  if (query != nullptr && (query->is_string() || query->is_binary())) {
    const std::string_view text = query->is_binary() ? base::opaque_text(*query) : query->get_ref<const std::string&>();
    for (const char* name : {"documents", "texts"}) {
      if (const Json* documents = base::member(body, name))
        bytes += std::ssize(text) * std::max<int64_t>(items_in(*documents) - 1, 0);
    }
  }
  return bytes / api::kBytesPerToken + 1;
}

std::optional<std::string> cap_tier(RequestInfo& info, api::Tier& tier, net::Responder& responder) {
  info.tier = tier;
  if (!info.account || tier >= info.account->max_tier) return std::nullopt;
  const api::Tier asked = tier;
  info.tier = tier = info.account->max_tier;
  responder.add_header("x-miser-service-tier", std::string(wire::tier_name(tier)));
  return fmt::format("service_tier is {}, not {}: this key may use no higher tier", wire::tier_name(tier),
                     wire::tier_name(asked));
}

void cap_tier(RequestInfo& info, wire::GenerationCall& call, net::Responder& responder) {
  // vLLM orders its queue by this field, whatever the tier.
  if (info.account && info.account->max_tier != api::Tier::priority) {
    size_t dropped = 0;
    for (api::Request& request : call.requests) dropped += request.unknown.erase("priority");
    if (dropped > 0) call.form.warnings.emplace_back("priority is ignored, since this key's tier is capped");
  }
  api::Tier& tier = call.envelope.tier;
  std::optional<std::string> warning = cap_tier(info, tier, responder);
  if (!warning) return;
  call.form.tier = tier;
  call.form.warnings.push_back(*std::move(warning));
  for (api::Request& request : call.requests) {
    // An upstream gets the field as it was sent.
    if (request.unknown.contains("service_tier")) request.unknown["service_tier"] = wire::tier_name(tier);
  }
}

void add_caller(const RequestInfo& info, api::Envelope& envelope) {
  envelope.tenant = info.tenant;
  envelope.account = info.account;
  envelope.traceparent = info.traceparent;
}

}  // namespace miser::server
