#include "serving/wire/translation.h"

namespace miser::wire {

Json function_tool(Field& tool, std::string_view parameters_key) {
  Json function = {{"name", tool.require("name").text().value_or("")}};
  if (auto description = tool.take("description").text()) function["description"] = *std::move(description);
  if (const Field parameters = tool.take(parameters_key); parameters.object())
    function["parameters"] = parameters.value();
  if (tool.take("strict").boolean() == true) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json function_call(const std::string& id, const std::string& name, Json arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

Json named_tool_choice(Field& choice) {
  return {{"type", "function"}, {"function", {{"name", choice.require("name").text().value_or("")}}}};
}

Json schema_format(const Field& schema) {
  schema.object();
  return {{"type", "json_schema"}, {"json_schema", {{"schema", schema.value()}}}};
}

}  // namespace miser::wire
