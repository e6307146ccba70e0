#include "engine/text/tokenizer/json_stages.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/text/tokenizer/characters.h"
#include "engine/text/tokenizer/json_fields.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

using base::member;

// ASCII's symbols count as punctuation too.
constexpr std::string_view kPunctuationPattern = R"([!-/:-@\[-`{-~\p{P}])";

Error unsupported() { return invalid("not supported"); }

// `names` are in the order of the enumeration.
template <class Enum>
Result<Enum> choice_field(const Json& step, std::string_view key, std::initializer_list<std::string_view> names,
                          std::string_view absent) {
  MISER_ASSIGN(const std::string_view name, text_field(step, key, absent));
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) return invalid("{} {} is not supported", key, quote(name));
  return static_cast<Enum>(found - names.begin());
}

Result<Regex> pattern_field(const Json& step) {
  const Json* pattern = member(step, "pattern");
  if (pattern == nullptr) return invalid("pattern is missing");
  const bool literal = member(*pattern, "String") != nullptr;
  MISER_ASSIGN(const std::string_view text, text_field(*pattern, literal ? "String" : "Regex"));
  return literal ? Regex::literal(text) : Regex::compile(text);
}

Result<MarkSpaces> read_metaspace(const Json& step) {
  MISER_ASSIGN(const std::string_view mark, text_field(step, "replacement"));
  if (mark.empty() || character_at(mark, 0).length != mark.size()) {
    return invalid("replacement must be one character, not {}", quote(mark));
  }
  MISER_ASSIGN(const bool prefixes, flag_field(step, "add_prefix_space", true));
  MISER_ASSIGN(const auto prefix, choice_field<MarkSpaces::Prefix>(step, "prepend_scheme", {"never", "first", "always"},
                                                                   prefixes ? "always" : "never"));
  return MarkSpaces{std::string(mark), prefix};
}

Status add_bert_normalizer(const Json& step, Normalizer& out) {
  MISER_ASSIGN(const bool cleans, flag_field(step, "clean_text", true));
  MISER_ASSIGN(const bool chinese, flag_field(step, "handle_chinese_chars", true));
  MISER_ASSIGN(const bool lowers, flag_field(step, "lowercase", true));
  MISER_ASSIGN(const bool strips, flag_field(step, "strip_accents", lowers));
  out.emplace_back(BertCleaning{cleans, chinese});
  if (strips) {
    MISER_ASSIGN(Regex accents, Regex::compile(R"(\p{Mn}+)"));
    out.insert(out.end(), {UnicodeForm(), Replace{std::move(accents), ""}});
  }
  if (lowers) out.emplace_back(Lowercase());
  return {};
}

Status add_normalizer(std::string_view type, const Json& step, Blueprint& out) {
  if (type == "BertNormalizer") return add_bert_normalizer(step, out.normalizer);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    out.normalizer.emplace_back(UnicodeForm{.composed = type.back() == 'C', .compatible = type[2] == 'K'});
  } else if (type == "Lowercase") {
    out.normalizer.emplace_back(Lowercase());
  } else if (type == "Precompiled") {
    MISER_ASSIGN(const std::string_view base64, text_field(step, "precompiled_charsmap"));
    MISER_ASSIGN(out.normalizer.emplace_back(), CharacterMap::parse(base64));
  } else if (type == "Prepend") {
    MISER_ASSIGN(const std::string_view text, text_field(step, "prepend"));
    out.normalizer.emplace_back(Prepend{std::string(text)});
  } else if (type == "Replace") {
    MISER_ASSIGN(Regex pattern, pattern_field(step));
    MISER_ASSIGN(const std::string_view content, text_field(step, "content"));
    out.normalizer.emplace_back(Replace{std::move(pattern), std::string(content)});
  } else if (type == "Strip") {
    MISER_ASSIGN(const bool left, flag_field(step, "strip_left", true));
    MISER_ASSIGN(const bool right, flag_field(step, "strip_right", true));
    out.normalizer.emplace_back(Strip{left, right});
  } else {
    return unsupported();
  }
  return {};
}

Status add_split(const Result<Regex>& pattern, Split::Matches matches, bool invert, PreTokenizer& out) {
  MISER_TRY(pattern);
  out.emplace_back(Split{*pattern, matches, invert});
  return {};
}

Status add_byte_level(const Json& step, PreTokenizer& out) {
  MISER_ASSIGN(const bool prefixes, flag_field(step, "add_prefix_space", true));
  MISER_ASSIGN(const bool splits, flag_field(step, "use_regex", true));
  if (prefixes) out.emplace_back(MarkSpaces{" "});
  if (splits) {
    MISER_TRY(add_split(Regex::compile(kGpt2Pattern), Split::Matches::isolated, false, out));
  }
  out.emplace_back(SpellBytes());
  return {};
}

Status add_pre_tokenizer(std::string_view type, const Json& step, Blueprint& blueprint) {
  PreTokenizer& out = blueprint.pre_tokenizer;
  if (type == "ByteLevel") return add_byte_level(step, out);
  if (type == "WhitespaceSplit" || type == "BertPreTokenizer") {
    MISER_TRY(add_split(Regex::compile(R"(\s+)"), Split::Matches::removed, false, out));
    return type == "WhitespaceSplit"
               ? Status()
               : add_split(Regex::compile(kPunctuationPattern), Split::Matches::isolated, false, out);
  }
  if (type == "Split" || type == "Punctuation") {
    MISER_ASSIGN(const auto matches,
                 choice_field<Split::Matches>(
                     step, "behavior", {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"},
                     "Isolated"));
    MISER_ASSIGN(const bool invert, flag_field(step, "invert", false));
    return add_split(type == "Split" ? pattern_field(step) : Regex::compile(kPunctuationPattern), matches, invert, out);
  }
  if (type == "Digits") {
    MISER_ASSIGN(const bool singly, flag_field(step, "individual_digits", false));
    const auto matches = singly ? Split::Matches::isolated : Split::Matches::contiguous;
    return add_split(Regex::compile(kDigitPattern), matches, false, out);
  }
  if (type == "Metaspace") {
    MISER_ASSIGN(const MarkSpaces marks, read_metaspace(step));
    MISER_ASSIGN(const bool splits, flag_field(step, "split", true));
    out.emplace_back(marks);
    return splits ? add_split(Regex::literal(marks.mark), Split::Matches::merged_with_next, false, out) : Status();
  }
  return unsupported();
}

// The ids for one special token of a template.
Status append_template_ids(const Json& step, const Json& piece, std::vector<TokenId>& out) {
  MISER_ASSIGN(const std::string_view name, text_field(piece, "id"));
  const Json* specials = member(step, "special_tokens");
  const Json* special = specials == nullptr ? nullptr : member(*specials, name);
  if (special == nullptr) return invalid("{} is not among special_tokens", quote(name));
  MISER_ASSIGN(const Json* ids, list_field(*special, "ids"));
  for (const Json& id : *ids) {
    MISER_ASSIGN(out.emplace_back(), as_token_id(id));
  }
  return {};
}

Status add_bert_framing(const Json& step, bool is_roberta, Framing& out) {
  for (const auto& [key, tokens] : {std::pair("cls", &out.prefix), std::pair("sep", &out.suffix)}) {
    MISER_ASSIGN(const Json* token, list_field(step, key));
    MISER_ASSIGN(tokens->emplace_back(), as_token_id(token->empty() ? Json() : token->back()));
  }
  out.middle.assign(is_roberta ? 2 : 1, out.suffix.back());
  out.marks_second = !is_roberta;
  return {};
}

// A pair has the single text's own start and end.
Status add_pair_framing(const Json& step, Framing& out) {
  const Json* pieces = member(step, "pair");
  if (pieces == nullptr) return {};
  int texts = 0;
  for (const Json& piece : *pieces) {
    const Json* special = member(piece, "SpecialToken");
    if (special != nullptr && texts == 1) MISER_TRY(append_template_ids(step, *special, out.middle));
    const Json* text = member(piece, "Sequence");
    if (text != nullptr && ++texts == 2) out.marks_second = text->contains("type_id") && (*text)["type_id"] != 0;
  }
  return {};
}

Status add_post_processor(std::string_view type, const Json& step, Blueprint& out) {
  if (type == "ByteLevel") return {};  // only trims offsets
  if (type == "BertProcessing" || type == "RobertaProcessing")
    return add_bert_framing(step, type[0] == 'R', out.framing);
  if (type != "TemplateProcessing") return unsupported();
  MISER_ASSIGN(const Json* pieces, list_field(step, "single"));
  std::vector<TokenId> prefix;
  int texts = 0;
  for (const Json& piece : *pieces) {
    if (const Json* special = member(piece, "SpecialToken")) {
      MISER_TRY(append_template_ids(step, *special, texts == 0 ? prefix : out.framing.suffix));
    } else {
      ++texts;
    }
  }
  if (texts != 1) return invalid("single must hold the text once, not {} times", texts);
  out.framing.prefix.insert(out.framing.prefix.begin(), prefix.begin(), prefix.end());
  return add_pair_framing(step, out.framing);
}

Status add_decoder(std::string_view type, const Json& step, Blueprint& blueprint) {
  Decoding& out = blueprint.decoding;
  if (type == "ByteLevel") {
    out.byte_level = true;
  } else if (type == "WordPiece") {
    MISER_ASSIGN(out.continuation, text_field(step, "prefix", "##"));
    out.strips_leading_space = true;
  } else if (type == "ByteFallback") {
    out.byte_fallback = true;
  } else if (type == "Metaspace") {
    MISER_ASSIGN(const MarkSpaces marks, read_metaspace(step));
    out.space_mark = marks.mark;
    out.strips_leading_space = marks.prefix != MarkSpaces::Prefix::never;
  } else if (type == "Replace") {
    MISER_ASSIGN(const std::string_view content, text_field(step, "content"));
    const Json* pattern = member(step, "pattern");
    if (pattern == nullptr || content != " " || !out.space_mark.empty()) {
      return invalid("only one replacement, of a string by a space, is supported");
    }
    MISER_ASSIGN(out.space_mark, text_field(*pattern, "String"));
  } else if (type == "Strip") {
    const auto equals = [&step](const char* key, const Json& value) {
      return step.contains(key) && step[key] == value;
    };
    if (!equals("content", " ") || !equals("start", 1) || !equals("stop", 0)) {
      return invalid("only stripping one leading space is supported");
    }
    out.strips_leading_space = true;
  } else if (type != "Fuse") {
    return unsupported();
  }
  return {};
}

struct Stage {
  std::string_view key;
  std::string_view sequence_key;
  Status (*add)(std::string_view type, const Json& step, Blueprint& out);
};

constexpr std::array kStages = {
    Stage{"normalizer", "normalizers", add_normalizer},
    Stage{"pre_tokenizer", "pretokenizers", add_pre_tokenizer},
    Stage{"post_processor", "processors", add_post_processor},
    Stage{"decoder", "decoders", add_decoder},
};

// The recursion is no deeper than base::kMaxJsonDepth.
Status add_steps(const Stage& stage, const Json& step, Blueprint& out) {
  const Result<std::string_view> type = text_field(step, "type");
  if (!type.ok()) return type.error().within(stage.key);
  if (*type != "Sequence") {
    const Status added = stage.add(*type, step, out);
    return added.ok() ? added : added.error().within(fmt::format("{} {}", stage.key, quote(*type)));
  }
  MISER_ASSIGN(const Json* steps, list_field(step, stage.sequence_key));
  for (const Json& inner : *steps) {
    MISER_TRY(add_steps(stage, inner, out));
  }
  return {};
}

}  // namespace

Status read_stages(const Json& root, Blueprint& out) {
  for (const Stage& stage : kStages) {
    if (const Json* step = member(root, stage.key)) {
      MISER_TRY(add_steps(stage, *step, out));
    }
  }
  if (member(root, "decoder") == nullptr) return invalid("decoder is missing, so tokens cannot be turned into text");
  return {};
}

}  // namespace miser::text::tokenizer
