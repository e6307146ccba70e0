#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/base/json.h"
#include "core/base/result.h"
#include "engine/text/tokenizer/vocabulary.h"

// Typed members of an object. Null counts as absent, which is an error unless a value is given for that case.
namespace miser::text::tokenizer {

Result<bool> flag_field(const Json& object, std::string_view key, bool absent);
Result<std::string_view> text_field(const Json& object, std::string_view key,
                                    std::optional<std::string_view> absent = std::nullopt);
Result<const Json*> list_field(const Json& object, std::string_view key);

Result<TokenId> as_token_id(const Json& value);

}  // namespace miser::text::tokenizer
