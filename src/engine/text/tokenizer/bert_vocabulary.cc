#include "engine/text/tokenizer/bert_vocabulary.h"

#include "engine/text/utf8.h"

namespace miser::text::tokenizer {

Result<std::string> bert_tokenizer_json(std::string_view vocab_txt, const Json& config) {
  MISER_TRY(check_utf8(vocab_txt));
  nlohmann::json ids = nlohmann::json::object();
  for (int id = 0; !vocab_txt.empty(); ++id) {
    std::string_view line = vocab_txt.substr(0, vocab_txt.find('\n'));
    vocab_txt.remove_prefix(std::min(line.size() + 1, vocab_txt.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    ids[std::string(line)] = id;
  }
  nlohmann::json root = {{"normalizer",
                          {{"type", "BertNormalizer"},
                           {"lowercase", config.value("do_lower_case", Json(true))},
                           {"strip_accents", config.value("strip_accents", Json())},
                           {"handle_chinese_chars", config.value("tokenize_chinese_chars", Json(true))}}},
                         {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
                         {"post_processor", {{"type", "BertProcessing"}}},
                         {"decoder", {{"type", "WordPiece"}}}};
  for (const char* token : {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}) {
    if (!ids.contains(token)) return invalid("it has no line {}", token);
    root["added_tokens"].push_back({{"id", ids[token]}, {"content", token}, {"special", true}});
  }
  root["post_processor"]["cls"] = nlohmann::json::array({"[CLS]", ids["[CLS]"]});
  root["post_processor"]["sep"] = nlohmann::json::array({"[SEP]", ids["[SEP]"]});
  root["model"] = {{"type", "WordPiece"}, {"unk_token", "[UNK]"}, {"vocab", std::move(ids)}};
  return root.dump();
}

}  // namespace miser::text::tokenizer
