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

Status read_scored_vocabulary(dom::object model, Blueprint& out) {
  dom::array vocab;
  if (!holds(model["vocab"], vocab)) return invalid("model.vocab must be a list of tokens with their scores");
  std::vector<std::string_view> spellings;
  for (const dom::element entry : vocab) {
    if (!holds(entry.at(0), spellings.emplace_back()) || !holds(entry.at(1), out.scores.emplace_back())) {
      return invalid("entry {} of model.vocab must be a token and its score", spellings.size() - 1);
    }
  }
  MISER_ASSIGN(out.vocabulary, make_vocabulary(spellings));
  return {};
}

Status read_model(dom::object model, Blueprint& out) {
  using enum Blueprint::Algorithm;
  const auto has = [&](std::string_view key) { return model[key].error() == simdjson::SUCCESS; };
  std::string_view type;
  // Early files leave it out.
  if (!holds(model["type"], type))
    type = has("unk_id") ? "Unigram" : has("max_input_chars_per_word") ? "WordPiece" : "BPE";
  if (type != "BPE" && type != "WordPiece" && type != "Unigram") {
    return invalid("the model type {} is not supported; only BPE, WordPiece and Unigram are", quote(type));
  }
  out.algorithm = type == "BPE" ? bpe : type == "WordPiece" ? word_piece : unigram;
  if (out.algorithm == unigram) return read_scored_vocabulary(model, out);
  MISER_ASSIGN(out.vocabulary, read_vocabulary(model));
  if (out.algorithm == bpe) {
    MISER_ASSIGN(out.merges, read_merges(model, out.vocabulary));
  }
  return {};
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
  MISER_TRY(read_model(model, out));

  return fmt::format(
      R"({{{}"model":{{{}"type":""}}}})",
      members_as_json(root, {"added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder"}),
      members_as_json(model, {"dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk",
                              "byte_fallback", "ignore_merges", "unk_id", "max_input_chars_per_word"}));
}

}  // namespace miser::text::tokenizer
