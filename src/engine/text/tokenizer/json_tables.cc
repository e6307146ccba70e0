#include "engine/text/tokenizer/json_tables.h"

#include <simdjson.h>

#include <vector>

#include "engine/text/tokenizer/bounds.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

namespace dom = simdjson::dom;

template <class Source, class T>
bool holds(const Source& source, T& value) {
  return source.get(value) == simdjson::SUCCESS;
}

Result<Vocabulary> read_vocabulary(dom::object model) {
  dom::object vocab;
  if (!holds(model["vocab"], vocab)) return invalid("model.vocab must be an object of tokens and their ids");
  std::vector<std::string_view> spellings;
  spellings.reserve(vocab.size());
  for (const auto [spelling, value] : vocab) {
    uint64_t id = 0;
    if (!holds(value, id) || id >= kMaxTokens) {
      return invalid("the id of the token {} must be a whole number from 0 to {}", quote(spelling), kMaxTokens - 1);
    }
    if (id >= spellings.size()) spellings.resize(id + 1);
    if (!spellings[id].empty()) {
      return invalid("the tokens {} and {} both have the id {}", quote(spellings[id]), quote(spelling), id);
    }
    spellings[id] = spelling;
  }
  return make_vocabulary(spellings);
}

Result<Merges> read_merges(dom::object model, const Vocabulary& vocabulary) {
  dom::array merges;
  if (!holds(model["merges"], merges)) return invalid("model.merges must be a list");
  std::vector<MergeText> pairs;
  pairs.reserve(merges.size());
  for (const dom::element merge : merges) {
    MergeText& pair = pairs.emplace_back();
    dom::array both;
    if (std::string_view line; holds(merge, line)) {
      MISER_ASSIGN(pair, split_merge(line));
    } else if (!holds(merge, both) || both.size() != 2 || !holds(both.at(0), pair.first) ||
               !holds(both.at(1), pair.second)) {
      return invalid("merge {} must be a string or a pair of strings", pairs.size() - 1);
    }
  }
  return Merges::listed(pairs, vocabulary);
}

// Those of these members that the object has, each followed by a comma.
std::string members_as_json(dom::object object, std::initializer_list<std::string_view> keys) {
  std::string text;
  for (const std::string_view key : keys) {
    if (dom::element value; holds(object[key], value)) text += fmt::format("\"{}\":{},", key, simdjson::minify(value));
  }
  return text;
}

}  // namespace

Result<std::string> read_tables(std::string tokenizer_json, Blueprint& out) {
  tokenizer_json.reserve(tokenizer_json.size() + simdjson::SIMDJSON_PADDING);
  dom::parser parser;
  dom::element document;
  if (const auto error = parser.parse(tokenizer_json).get(document); error != simdjson::SUCCESS) {
    return invalid("not valid JSON: {}", simdjson::error_message(error));
  }
  dom::object root;
  dom::object model;
  if (!holds(document, root) || !holds(root["model"], model)) return invalid("model must be an object");
  // Early files leave the type out.
  if (std::string_view type; holds(model["type"], type) && type != "BPE") {
    return invalid("the model type {} is not supported; only BPE is", quote(type));
  }
  MISER_ASSIGN(out.vocabulary, read_vocabulary(model));
  MISER_ASSIGN(out.merges, read_merges(model, out.vocabulary));

  return fmt::format(
      R"({{{}"model":{{{}"type":"BPE"}}}})",
      members_as_json(root, {"added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder"}),
      members_as_json(model, {"dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk",
                              "byte_fallback", "ignore_merges"}));
}

}  // namespace miser::text::tokenizer
