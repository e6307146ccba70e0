#include "engine/text/tokenizer/json_added_tokens.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <unordered_map>
#include <utility>

#include "engine/text/tokenizer/json_fields.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

using base::member;

// From a string, or from an object with content and flags. The id is left open.
Result<AddedToken> read_token(const Json& value, bool control) {
  if (value.is_string()) return AddedToken{.content = value.get<std::string>(), .control = control};
  AddedToken token;
  MISER_ASSIGN(token.content, text_field(value, "content"));
  MISER_ASSIGN(const bool special, flag_field(value, "special", false));
  token.control = control || special;
  MISER_ASSIGN(token.lstrip, flag_field(value, "lstrip", false));
  MISER_ASSIGN(token.rstrip, flag_field(value, "rstrip", false));
  MISER_ASSIGN(token.single_word, flag_field(value, "single_word", false));
  MISER_ASSIGN(token.normalized, flag_field(value, "normalized", !token.control));
  return token;
}

// A blueprint's added tokens by content. Like transformers, it gives a new token the next free id.
class AddedByContent {
 public:
  explicit AddedByContent(Blueprint& blueprint) : blueprint_(blueprint), next_id_(blueprint.vocabulary.size()) {
    for (size_t at = 0; at < blueprint.added.size(); ++at) {
      places_[blueprint.added[at].content] = at;
      next_id_ = std::max(next_id_, blueprint.added[at].id + 1);
    }
  }

  // The entry with the token's content, which is the token itself if there was none.
  AddedToken& entry(const AddedToken& token) {
    const auto [place, is_new] = places_.try_emplace(token.content, blueprint_.added.size());
    if (is_new) {
      const TokenId known = blueprint_.vocabulary.find(token.content);
      blueprint_.added.emplace_back(token).id = known == kNoToken ? next_id_++ : known;
    }
    return blueprint_.added[place->second];
  }

 private:
  Blueprint& blueprint_;
  std::unordered_map<std::string, size_t> places_;
  TokenId next_id_;
};

Status read_decoder_tokens(const Json& tokens, AddedByContent& added) {
  if (!tokens.is_object()) return invalid("must be an object, not {}", base::excerpt(tokens));
  std::map<int64_t, const Json*> by_id;
  for (const auto& [key, value] : tokens.get_ref<const Json::object_t&>()) {
    int64_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      return invalid("{} is not a token's id", quote(key));
    }
    by_id[id] = &value;
  }
  for (const auto& [id, value] : by_id) {
    MISER_ASSIGN(AddedToken token, read_token(*value, false));
    if (token.content.empty()) continue;
    AddedToken& entry = added.entry(token);
    token.id = entry.id;
    entry = std::move(token);
  }
  return {};
}

Status read_role(std::string_view role, const Json& value, AddedByContent& added, Framing& framing) {
  MISER_ASSIGN(const AddedToken token, read_token(value, true));
  if (token.content.empty()) return {};
  AddedToken& entry = added.entry(token);
  if (role == "bos_token") framing.bos_text = entry.content;
  if (role == "eos_token") {
    framing.eos_text = entry.content;
    framing.stops.push_back(entry.id);
  }
  if (role == "bos_token" || role == "eos_token") entry.control = true;
  return {};
}

// The keys that name special tokens, in the order in which transformers numbers new ones.
std::vector<std::string> role_keys(const Json& config) {
  std::vector<std::string> keys = {"bos_token", "eos_token", "unk_token", "sep_token",
                                   "pad_token", "cls_token", "mask_token"};
  const auto standard = static_cast<std::ptrdiff_t>(keys.size());
  for (const auto& [key, value] : config.get_ref<const Json::object_t&>()) {
    const bool listed = std::count(keys.begin(), keys.begin() + standard, key) > 0;
    if (!listed && key.ends_with("_token") && value.is_string()) keys.push_back(key);
  }
  return keys;
}

}  // namespace

Status read_added_tokens(const Json& root, Blueprint& out) {
  if (member(root, "added_tokens") == nullptr) return {};
  MISER_ASSIGN(const Json* tokens, list_field(root, "added_tokens"));
  std::unordered_map<TokenId, std::string> owners;
  for (const Json& value : *tokens) {
    const Json* id = member(value, "id");
    if (id == nullptr) return invalid("the added token {} has no id", base::excerpt(value));
    Result<AddedToken> token = read_token(value, false);
    if (!token.ok()) return token.error().within("added_tokens");
    MISER_ASSIGN(token->id, as_token_id(*id));

    const std::string_view spelled = token->id < out.vocabulary.size() ? out.vocabulary[token->id] : "";
    const std::string& owner = owners.try_emplace(token->id, spelled.empty() ? token->content : spelled).first->second;
    if (owner != token->content) {
      return invalid("the tokens {} and {} both have the id {}", quote(owner), quote(token->content), token->id);
    }
    // As in `tokenizers`, a token that the vocabulary has keeps its id there.
    if (const TokenId known = out.vocabulary.find(token->content); known != kNoToken) token->id = known;
    out.added.push_back(*std::move(token));
  }
  return {};
}

Status read_config_tokens(const Json& config, Blueprint& out) {
  AddedByContent added(out);
  if (const Json* tokens = member(config, "added_tokens_decoder")) {
    if (const Status read = read_decoder_tokens(*tokens, added); !read.ok()) {
      return read.error().within("added_tokens_decoder");
    }
  }
  for (const std::string& role : role_keys(config)) {
    const Json* value = member(config, role);
    const Status read = value == nullptr ? Status() : read_role(role, *value, added, out.framing);
    if (!read.ok()) return read.error().within(role);
  }
  for (const std::string_view key : {"extra_special_tokens", "additional_special_tokens"}) {
    const Json* values = member(config, key);
    if (values == nullptr || values->empty()) continue;
    for (const Json& value : *values) {
      if (const Status read = read_role(key, value, added, out.framing); !read.ok()) return read.error().within(key);
    }
    break;  // the second is the first's old name
  }
  return {};
}

}  // namespace miser::text::tokenizer
