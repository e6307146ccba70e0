// The input is a GGUF file.

#include "checks.h"
#include "scratch.h"

namespace miser::fuzz {

Result<Verdict> probe_gguf(std::string_view input) {
  static const Scratch scratch;
  MISER_ACCEPT(const auto checkpoint, weights::Checkpoint::open(scratch.put("m-00001-of-00002.gguf", input)));
  const auto tokenizer = text::Tokenizer::load(checkpoint);
  if (tokenizer.ok()) MISER_TRY(check_tokenizer(*tokenizer, "<s>ab  Ba 12 é中😀\n</s>"));
  MISER_TRY(verdict_on(tokenizer));
  MISER_TRY(verdict_on(text::ChatTemplate::load(checkpoint)));
  MISER_ASSIGN(const Verdict model, probe_model(checkpoint));
  return tokenizer.ok() ? Verdict() : model;
}

}  // namespace miser::fuzz
