#pragma once

#include <optional>
#include <string>

#include "core/base/result.h"
#include "engine/text/chat_template.h"
#include "engine/weights/checkpoint.h"

// Where a model keeps its chat templates and the tokens that they name.
namespace miser::text {

struct TemplateSources {
  std::optional<std::string> plain;
  std::optional<std::string> with_tools;
};

Result<TemplateSources> read_template_sources(const weights::Checkpoint& checkpoint);
Result<SpecialTokens> read_special_tokens(const weights::Checkpoint& checkpoint);

}  // namespace miser::text
