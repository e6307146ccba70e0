#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/request.h"
#include "core/base/result.h"

// The requests that show how a model reads text, in llama-server's shapes.
namespace miser::wire {

template <class Input>
struct TextCall {
  std::optional<std::string> model;
  Input input;
};

Result<TextCall<std::string>> parse_tokenize(std::string_view body);
Result<TextCall<std::vector<api::TokenId>>> parse_detokenize(std::string_view body);
// Reads only the parts of a chat request that decide its prompt.
Result<TextCall<api::Request>> parse_apply_template(std::string_view body);

}  // namespace miser::wire
