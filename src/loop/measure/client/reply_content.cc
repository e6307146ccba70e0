#include "loop/measure/client/reply_content.h"

#include <simdjson.h>

#include "loop/measure/client/faults.h"
#include "loop/measure/client/server_figures.h"

namespace miser::measure {
namespace {

namespace dom = simdjson::dom;
using Found = simdjson::simdjson_result<dom::element>;

// Empty unless it is a string. The same goes for the two below.
template <class Value>
std::string_view string_in(const Value& value) {
  std::string_view text;
  return value.get(text) == simdjson::SUCCESS ? text : "";
}

template <class Value, class Visit>
void for_items(const Value& value, const Visit& visit) {
  if (dom::array items; value.get(items) == simdjson::SUCCESS) {
    for (const dom::element item : items) visit(item);
  }
}

template <class Value, class Visit>
void for_members(const Value& value, const Visit& visit) {
  if (dom::object members; value.get(members) == simdjson::SUCCESS) {
    for (const auto& [key, member] : members) visit(key, member);
  }
}

bool has_substance(const Found& found) {
  dom::element value;
  if (found.get(value) != simdjson::SUCCESS || value.is_null()) return false;
  if (value.is_string()) return !string_in(value).empty();
  if (dom::array items; value.get(items) == simdjson::SUCCESS) return items.size() > 0;
  if (dom::object members; value.get(members) == simdjson::SUCCESS) return members.size() > 0;
  return true;
}

void read_tool_call(const Found& function, Content& content) {
  const size_t bytes = string_in(function["name"]).size() + string_in(function["arguments"]).size();
  content.tool_bytes += bytes;
  content.other_output |= bytes > 0;
}

void read_delta(dom::element delta, Content& content) {
  for_members(delta, [&content](std::string_view key, dom::element value) {
    if (key == "content" || key == "refusal") {
      content.text += string_in(value);
      for_items(value, [&content](dom::element part) {
        content.text += string_in(part["text"]);
        for_items(part["thinking"],
                  [&](dom::element step) { content.reasoning_bytes += string_in(step["text"]).size(); });
      });
    } else if (key == "reasoning" || key == "reasoning_content") {  // some servers send both, alike
      content.reasoning_bytes = std::max(content.reasoning_bytes, string_in(value).size());
    } else if (key == "tool_calls") {
      for_items(value, [&content](dom::element call) { read_tool_call(call["function"], content); });
    } else if (key == "function_call") {
      read_tool_call(Found(dom::element(value)), content);
    }
  });
}

void read_choice(dom::element choice, Content& content, run::Record& record) {
  for_members(choice, [&](std::string_view key, dom::element value) {
    if (key == "delta" || key == "message") {
      read_delta(value, content);
    } else if (key == "text") {
      content.text += string_in(value);
    } else if (key == "finish_reason") {
      if (!string_in(value).empty()) content.finish_reason = string_in(value);
    } else {
      read_figures(key, value, record);
    }
  });
}

void read_pointed(dom::element document, const std::string& pointer, Content& content) {
  const Found found = document.at_pointer(pointer);
  content.text = string_in(found);
  content.other_output = content.text.empty() && has_substance(found);
}

bool is_error(std::string_view key, dom::element value) {
  if (key == "error") {
    bool flag = false;
    return value.get(flag) == simdjson::SUCCESS ? flag
                                                : !value.is_number() && has_substance(Found(dom::element(value)));
  }
  if (key == "x_groq") return has_substance(value["error"]);
  return (key == "object" || key == "type") && string_in(value) == "error";
}

}  // namespace

std::optional<Content> read_content(std::string_view document, const Target& target, run::Record& record) {
  thread_local dom::parser parser;
  dom::element root;
  if (parser.parse(document.data(), document.size()).get(root) != simdjson::SUCCESS) return std::nullopt;
  Content content;
  for_members(root, [&](std::string_view key, dom::element value) {
    if (key == "choices") {
      for_items(value, [&](dom::element choice) { read_choice(choice, content, record); });
    } else if (key == "data" && target.api == Api::embeddings) {
      for_items(value, [&](dom::element item) { content.other_output |= has_substance(item["embedding"]); });
    } else if (key == "outputs" && target.api == Api::tensors) {
      content.other_output = value.is_array();
    } else if (bool done = false; key == "done" && value.get(done) == simdjson::SUCCESS) {
      content.done = done;
    } else if (key == "done_reason") {
      content.finish_reason = string_in(value);
    } else if (is_error(key, value)) {
      content.error = error_words(key == "x_groq" ? simdjson::minify(value) : document);
    } else {
      read_figures(key, value, record);
    }
  });
  if (content.finish_reason == "error" && !content.error) content.error = "its finish_reason is \"error\"";
  if (target.api == Api::custom) read_pointed(root, target.text_pointer, content);
  return content;
}

Status check_pointer(const std::string& pointer) {
  bool valid = pointer.empty() || pointer[0] == '/';
  for (size_t at = pointer.find('~'); at != std::string::npos; at = pointer.find('~', at + 1)) {
    valid = valid && (pointer[at + 1] == '0' || pointer[at + 1] == '1');
  }
  if (valid) return {};
  return failure(ErrorKind::usage, "\"{}\" is not a JSON pointer, such as /choices/0/text", pointer);
}

}  // namespace miser::measure
