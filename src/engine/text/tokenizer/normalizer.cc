#include "engine/text/tokenizer/normalizer.h"

#include <algorithm>
#include <utility>

#include "engine/text/tokenizer/bounds.h"
#include "engine/text/tokenizer/characters.h"

namespace miser::text::tokenizer {
namespace {

// Copies a passage with replacements, which must come from left to right.
class Rewriter {
 public:
  explicit Rewriter(const Passage& source) : source_(source), result_{.at_start = source.at_start} {}

  std::string_view text() const { return source_.text; }

  void replace(Span old, std::string_view with) {
    if (result_.text.size() > kMaxRewrittenBytes) return;
    copy_to(old.begin);
    if (result_.text.empty() && with.empty() && old.end > old.begin) result_.at_start = false;
    // An insertion takes after the byte that follows it.
    const std::string_view replaced = Span{old.begin, std::max(old.end, old.begin + 1)}.in(source_.trust);
    result_.text += with;
    result_.trust.append(with.size(), replaced.find(kTyped) == std::string_view::npos ? kTrusted : kTyped);
    copied_ = old.end;
  }

  Result<Passage> finish() {
    copy_to(source_.text.size());
    if (result_.text.size() <= kMaxRewrittenBytes) return std::move(result_);
    return invalid("the normalizer makes the text larger than {} MiB", kMaxRewrittenBytes >> 20);
  }

 private:
  void copy_to(size_t end) {
    result_.text.append(source_.text, copied_, end - copied_);
    result_.trust.append(source_.trust, copied_, end - copied_);
  }

  const Passage& source_;
  Passage result_;
  size_t copied_ = 0;
};

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

// ASCII is in every form, and joins nothing before it: only runs of other characters change, with the one before.
Status apply(UnicodeForm form, Rewriter& out) {
  const std::string_view text = out.text();
  std::vector<int32_t> codes;
  std::string formed;
  for (size_t end = 0;;) {
    const size_t run = std::find_if_not(text.begin() + end, text.end(), is_ascii) - text.begin();
    if (run == text.size()) return {};
    end = std::find_if(text.begin() + run, text.end(), is_ascii) - text.begin();
    const Span old = {run == 0 ? 0 : run - 1, end};
    to_form(form, old.in(text), codes, formed);
    // What stays as it was keeps its own trust.
    const size_t kept = std::ranges::mismatch(formed, old.in(text)).in1 - formed.begin();
    if (formed != old.in(text)) out.replace({old.begin + kept, end}, std::string_view(formed).substr(kept));
  }
}

Status apply(Lowercase /*step*/, Rewriter& out) {
  std::string lower;
  for (Span old; old.end < out.text().size();) {
    old = {old.end, old.end + character_at(out.text(), old.end).length};
    to_lowercase(old.in(out.text()), lower);
    if (lower != old.in(out.text())) out.replace(old, lower);
  }
  return {};
}

Status apply(const Prepend& step, Rewriter& out) {
  out.replace({}, step.text);
  return {};
}

Status apply(const Replace& step, Rewriter& out) {
  std::vector<Span> matches;
  MISER_TRY(step.pattern.find_all(out.text(), matches));
  for (const Span match : matches) out.replace(match, step.content);
  return {};
}

Status apply(Strip step, Rewriter& out) {
  const std::string_view text = out.text();
  const size_t begin = step.left ? leading_space(text) : 0;
  out.replace({0, begin}, "");
  if (step.right) out.replace({text.size() - trailing_space(text.substr(begin)), text.size()}, "");
  return {};
}

}  // namespace

Status normalize(const Normalizer& normalizer, Passage& passage) {
  for (const auto& step : normalizer) {
    if (passage.text.empty()) break;
    Rewriter out(passage);
    MISER_TRY(std::visit([&out](const auto& chosen) { return tokenizer::apply(chosen, out); }, step));
    MISER_ASSIGN(passage, out.finish());
  }
  return {};
}

}  // namespace miser::text::tokenizer
