#pragma once

#include <string>
#include <vector>

#include "serving/wire/field.h"

// Other APIs' requests become chat requests. Each checks its own fields, so that an error names what the client sent.
// What it does not know, such as the sampling fields, passes through.
namespace miser::wire {

struct Translation {
  Json chat;
  std::string format_field;  // these two: where the schemas were
  std::string parameters_field;
  Json repeated;  // what the reply says again
  std::vector<std::string> warnings;
};

Translation from_responses(Field& body);
Translation from_messages(Field& body);

// For both.
Json function_tool(Field& tool, std::string_view parameters_key);
Json function_call(const std::string& id, const std::string& name, Json arguments);
Json named_tool_choice(Field& choice);
Json schema_format(const Field& schema);

}  // namespace miser::wire
