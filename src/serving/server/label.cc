#include "serving/server/label.h"

#include "serving/policy/messages.h"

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

}  // namespace

Label label_of(const net::IncomingRequest& request, std::string_view route, std::string_view operation,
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

void describe(const wire::GenerationCall& call, Label& label) {
  const api::Request& request = call.requests.front();
  label.tier = request.tier;
  label.max_tokens = request.max_tokens;
  label.temperature = request.sampling.temperature;
  label.stream = call.form.stream;
  if (const auto* chat = std::get_if<api::Chat>(&request.prompt)) label.prompt = shape_of(*chat);
  if (const auto* text = std::get_if<std::string>(&request.prompt)) label.prompt.question = std::ssize(*text);
  if (!label.account || !label.account->tokens) return;
  for (const api::Request& each : call.requests) label.tokens += api::estimated_tokens(each.prompt);
}

void sign(const Label& label, wire::GenerationCall& call) {
  for (api::Request& request : call.requests) {
    request.tenant = label.tenant;
    request.account = label.account;
    request.whole = !call.form.stream;
    request.traceparent = label.traceparent;
  }
}

}  // namespace miser::server
