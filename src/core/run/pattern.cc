#include "core/run/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "core/base/time.h"

namespace miser::run {
namespace {

std::string pcre_words(int error) {
  std::array<char, 256> words = {};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(words.data()), words.size());
  return words.data();
}

// PCRE2 counts its steps anew at each starting place, so only a clock bounds the whole search.
struct Deadline {
  base::TimePoint moment = base::Clock::now() + kMaxPatternTime;
  int64_t steps = 0;

  // A short search never looks at the clock, so a pause of the whole process cannot fail it.
  static int check(pcre2_callout_block*, void* self) {
    auto& [end, count] = *static_cast<Deadline*>(self);
    return ++count % 1024 == 0 && base::Clock::now() > end ? PCRE2_ERROR_MATCHLIMIT : 0;
  }
};

}  // namespace

Result<Pattern> Pattern::compile(std::string_view source, bool timed) {
  const uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | (timed ? PCRE2_AUTO_CALLOUT : 0);
  int error = 0;
  PCRE2_SIZE place = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), options, &error, &place, nullptr);
  if (code == nullptr) return invalid("{} at byte {}", pcre_words(error), place);
  Pattern pattern;
  pattern.code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  return pattern;
}

Result<std::optional<std::string_view>> Pattern::find(std::string_view text, size_t from) const {
  const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  MISER_CHECK(match != nullptr && limits != nullptr);
  Deadline deadline;
  pcre2_set_callout(limits.get(), Deadline::check, &deadline);
  pcre2_set_match_limit(limits.get(), kMaxPatternSteps);
  pcre2_set_heap_limit(limits.get(), kMaxPatternKibibytes);

  if (text.empty()) text = "";  // PCRE2 takes no null pointer
  const int status = pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), limits.get());
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) return invalid("{}", pcre_words(status));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
  return text.substr(ends[0], ends[1] - ends[0]);
}

}  // namespace miser::run
