// The input is a JSON value that passes through the gateway: as a field that stays text, as an error's message, and as
// a request to Ollama, Messages or Responses, or a line of Ollama's reply.

#include "checks.h"
#include "core/base/json.h"
#include "core/base/json_cost.h"
#include "core/base/redaction.h"
#include "serving/upstream/addresses.h"
#include "serving/wire/client/chunk.h"
#include "serving/wire/client/native.h"
#include "serving/wire/client/ollama.h"

namespace miser::fuzz {
namespace {

size_t allocations_of(const base::Json& value) {
  if (!value.is_structured()) return value.is_string() ? 1 : 0;
  size_t count = 1 + (value.is_object() ? value.size() : 0);
  for (const base::Json& inner : value) count += allocations_of(inner);
  return count;
}

// Only a member of many values stays text, and only in a long document.
Status check_unparsed_member(std::string_view input) {
  static const std::string kLists = base::to_text(std::vector(1100, base::Json::array()));
  static const std::string kSpaces(size_t{256} << 10, ' ');
  const std::string text = fmt::format(R"({{"a":{0},"unread":[{0},{1}],"z":{0}}}{2})", input, kLists, kSpaces);
  const auto tree = base::parse_json(text);
  const auto partly = base::parse_json(text, [](int depth, std::string_view key) { return depth == 1 && key != "a"; });
  MISER_PROPERTY(tree.ok() == partly.ok(), "{}", (tree.ok() ? partly : tree).error().message);
  if (!tree.ok()) return {};
  const auto again = base::parse_json(base::to_text(*partly));
  MISER_PROPERTY(again.ok() && *again == *tree, "it is relayed as another value");
  return {};
}

Status check_message(std::string_view message) {
  const std::set<std::string, std::less<>> hosts = {"gpu-7.internal"};
  const std::string said = fmt::format("{0} gpu-7.internal:8000 {0}", message);
  const std::string shown = upstream::AddressFilter(hosts).clean(said, upstream::AddressFilter::Level::likely);
  MISER_PROPERTY(shown.find(" gpu-7.internal:8000 ") == std::string::npos, "{}", shown);
  const std::string start = base::common_start(fmt::format("{} zebracorn", message));
  MISER_PROPERTY(start.find("zebracorn") == std::string::npos, "{}", start);
  return {};
}

Status check_ollama(const base::Json& value) {
  wire::has_ollama_routes(value);
  if (!value.is_object()) return {};
  wire::ChunkReader reader({.format = wire::ChunkReader::Format::ollama, .relays = true});
  const std::optional<wire::Chunk> line = reader.read(base::to_text(value));
  MISER_PROPERTY(line && !line->choices.empty(), "a line of Ollama's has no choice");
  for (const bool is_chat : {false, true}) {
    if (const auto body = wire::ollama_body(value, is_chat); body.ok()) MISER_TRY(check_json(base::to_text(*body)));
  }
  std::string messages;
  return wire::OllamaMessages().append(messages, value) ? check_json("[" + messages + "]") : Status();
}

}  // namespace

Result<Verdict> probe_relay(std::string_view input) {
  const base::JsonCost cost = base::json_cost(input);
  MISER_TRY(check_unparsed_member(input));
  MISER_TRY(check_message(input));
  MISER_ACCEPT(const base::Json value, base::parse_json(input));
  MISER_PROPERTY(cost.nodes >= allocations_of(value), "{} against {}", cost.nodes, allocations_of(value));
  MISER_TRY(check_ollama(value));
  for (const auto& native : {wire::messages_body(value, {}), wire::responses_body(value, {})}) {
    if (native.ok()) MISER_TRY(check_json(base::to_text(native->body)));
  }
  return Verdict();
}

}  // namespace miser::fuzz
