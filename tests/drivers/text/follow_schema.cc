// follow_schema MODEL answers each line of standard input, a JSON object, with one line:
//
//   {"schema": S, "texts": [TEXT], "walks": N, "audit": BOOL}
//   {"accepts": [BOOL], "walks": [TEXT], "compile_ms": TIME, "mask_ms": MEAN} or {"error": MESSAGE}
//
// A walk takes random tokens from the masks, and is left out if it does not end. With "audit", every mask is compared
// with asking the grammar about each token.

#include <iostream>
#include <random>

#include "core/base/time.h"
#include "engine/text/grammar/guide.h"
#include "engine/text/reply/reply_grammar.h"
#include "engine/weights/checkpoint.h"

namespace miser {
namespace {

using text::grammar::Grammar;
using text::grammar::Guide;
using text::grammar::TokenIndex;

constexpr int kLongestWalk = 400;

base::Duration mask_time;
int masks = 0;

Result<std::vector<api::TokenId>> allowed_tokens(Guide& guide, const TokenIndex& index, bool audit) {
  const base::TimePoint start = base::Clock::now();
  const uint64_t* const mask = guide.mask(guide.cursor());
  mask_time += base::Clock::now() - start;
  ++masks;
  std::vector<api::TokenId> tokens;
  for (api::TokenId token = 0; token < index.tokenizer().size(); ++token) {
    const bool is_allowed = (mask[token / 64] >> (token % 64) & 1) != 0;
    if (is_allowed) tokens.push_back(token);
    if (!audit || std::ranges::count(index.stops(), token) > 0) continue;
    if (is_allowed != guide.after(guide.cursor(), token).has_value())
      return invalid("the mask is wrong about token {}", token);
  }
  if (tokens.empty()) return invalid("a dead end");
  return tokens;
}

Result<std::optional<std::string>> walk(Guide guide, const TokenIndex& index, std::mt19937& random, bool audit) {
  std::string text;
  for (int step = 0; step < kLongestWalk; ++step) {
    if (guide.done(guide.cursor())) return text;
    Result<std::vector<api::TokenId>> tokens = allowed_tokens(guide, index, audit);
    if (!tokens.ok()) return tokens.error().within(text);
    // Escapes, single bytes and closing marks would otherwise be drowned by words.
    constexpr std::string_view kRare[] = {"", "\\", "\"]}", "]}", "u\xED\xF0\xE0\xF4"};
    const std::string_view wanted = kRare[random() % std::size(kRare)];
    const auto is_wanted = [&](api::TokenId token) { return index.text_of(token).find_first_of(wanted) == 0; };
    if (std::ranges::any_of(*tokens, is_wanted)) std::erase_if(*tokens, std::not_fn(is_wanted));
    const api::TokenId token = (*tokens)[random() % tokens->size()];
    if (std::ranges::count(index.stops(), token) > 0) return text;
    if (!guide.accept(token)) return invalid("{}: an allowed token was refused", text);
    text += index.text_of(token);
  }
  return std::nullopt;
}

Result<Json> answer(const TokenIndex& index, const Json& request) {
  const base::TimePoint start = base::Clock::now();
  Result<text::ReplyGrammar> compiled = text::compile_reply({{}, {.schema = request["schema"], .field = "schema"}, {}});
  if (!compiled.ok()) return Json{{"error", compiled.error().message}};
  Json reply = {
      {"accepts", Json::array()}, {"walks", Json::array()}, {"compile_ms", base::to_ms(base::Clock::now() - start)}};
  const auto grammar = std::make_shared<const Grammar>(std::move(compiled->grammar));
  text::grammar::Automaton automaton(*grammar);
  for (const Json& text : request.value("texts", Json::array())) {
    reply["accepts"].push_back(automaton.may_end(automaton.next(automaton.start(), text.get<std::string>())));
  }
  std::mt19937 random(base::to_text(request).size());
  for (int i = 0; i < request.value("walks", 0); ++i) {
    MISER_ASSIGN(const auto text, walk(Guide(grammar, index), index, random, request.value("audit", false)));
    if (text) reply["walks"].push_back(*text);
  }
  reply["mask_ms"] = base::to_ms(std::exchange(mask_time, {})) / std::max(std::exchange(masks, 0), 1);
  return reply;
}

Status run(const std::string& path) {
  MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(path));
  MISER_ASSIGN(const auto tokenizer, text::Tokenizer::load(checkpoint));
  const TokenIndex index(tokenizer, tokenizer.stop_tokens(), {});
  for (std::string line; std::getline(std::cin, line);) {
    MISER_ASSIGN(const Json request, base::parse_json(line));
    const Result<Json> reply = answer(index, request);
    if (!reply.ok()) return reply.error().within(line);
    std::cout << reply->dump() << '\n';  // throws on text that is not UTF-8
  }
  return {};
}

}  // namespace
}  // namespace miser

int main(int argc, char** argv) try {
  const miser::Status status = argc == 2 ? miser::run(argv[1]) : miser::invalid("usage: follow_schema MODEL");
  if (!status.ok()) std::cerr << status.error().message << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
