#include "engine/text/tokenizer/json_fields.h"

#include "engine/text/tokenizer/bounds.h"

namespace miser::text::tokenizer {
namespace {

Error wrong(std::string_view key, std::string_view wanted, const Json* value) {
  if (value == nullptr) return invalid("{} is missing", key);
  return invalid("{} must be {}, not {}", key, wanted, base::excerpt(*value));
}

}  // namespace

Result<bool> flag_field(const Json& object, std::string_view key, bool absent) {
  const Json* value = base::member(object, key);
  if (value == nullptr) return absent;
  if (!value->is_boolean()) return wrong(key, "true or false", value);
  return value->get<bool>();
}

Result<std::string_view> text_field(const Json& object, std::string_view key, std::optional<std::string_view> absent) {
  const Json* value = base::member(object, key);
  if (value == nullptr && absent) return *absent;
  if (value == nullptr || !value->is_string()) return wrong(key, "a string", value);
  return std::string_view(value->get_ref<const std::string&>());
}

Result<const Json*> list_field(const Json& object, std::string_view key) {
  const Json* value = base::member(object, key);
  if (value == nullptr || !value->is_array()) return wrong(key, "a list", value);
  return value;
}

Result<TokenId> as_token_id(const Json& value) {
  if (value.is_number_integer() && value.get<int64_t>() >= 0 && value.get<int64_t>() < kMaxTokens) {
    return value.get<TokenId>();
  }
  return wrong("a token's id", fmt::format("a whole number from 0 to {}", kMaxTokens - 1), &value);
}

}  // namespace miser::text::tokenizer
