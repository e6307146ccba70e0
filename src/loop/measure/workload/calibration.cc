#include "loop/measure/workload/calibration.h"

#include <algorithm>

#include "loop/measure/workload/agent_tools.h"
#include "loop/measure/workload/prose.h"

namespace miser::measure {
namespace {

constexpr Calibration kWordsAlone = {.per_message = 0, .per_request = 0};
constexpr int kSampleWords = 16;  // of each message
constexpr int kExtraWords = 480;
constexpr int kExtraExchanges = 2;
// Its prose has the average number of bytes, marks and line breaks, which so short a text seldom has.
constexpr uint64_t kTypicalSeed = 1242;

enum Sample { plain_sample, longer_sample, history_sample, tools_sample, tool_calls_sample };

Message sample_message(const char* role, uint64_t seed, int words = kSampleWords) {
  return prose_part(role, seed, words, kWordsAlone).message;
}

}  // namespace

std::vector<Call> calibration_samples(const Source::Facts& facts) {
  Call plain{.max_tokens = 1};
  if (facts.system) plain.messages.push_back(sample_message("system", 1));
  plain.messages.push_back(sample_message("user", kTypicalSeed));

  std::vector<Call> calls(facts.tools ? tool_calls_sample + 1 : history_sample + 1, plain);
  calls[longer_sample].messages.back() = sample_message("user", kTypicalSeed, kSampleWords + kExtraWords);
  for (int i = 0; i < kExtraExchanges; ++i) {
    calls[history_sample].messages.push_back(sample_message("assistant", 10 + i));
    calls[history_sample].messages.push_back(sample_message("user", 20 + i));
    if (!facts.tools) continue;
    calls[tools_sample].tools = calls[tool_calls_sample].tools = agent_tools();
    for (Part& part : tool_round(i + 1, 30 + i, kSampleWords, kWordsAlone)) {
      calls[tool_calls_sample].messages.push_back(std::move(part.message));
    }
  }
  return calls;
}

Result<Calibration> fit_calibration(const Source::Facts& facts, std::span<const int> prompt_tokens) {
  MISER_CHECK(prompt_tokens.size() == calibration_samples(facts).size());
  const auto count = [&](Sample sample) { return static_cast<double>(prompt_tokens[sample]); };
  Calibration fit;
  fit.per_word = (count(longer_sample) - count(plain_sample)) / kExtraWords;
  const double text = kSampleWords * fit.per_word;
  fit.per_message = std::max(0.0, (count(history_sample) - count(plain_sample)) / (2 * kExtraExchanges) - text);
  fit.per_request = std::max(0.0, count(plain_sample) - (facts.system ? 2 : 1) * (text + fit.per_message));
  if (facts.tools) {
    fit.tools = std::max(0.0, count(tools_sample) - count(plain_sample));
    const double round = (count(tool_calls_sample) - count(tools_sample)) / kExtraExchanges;
    fit.per_call = std::max(0.0, round - text - 2 * fit.per_message);
  }
  if (const auto stored = Calibration::parse(fit.text())) return *stored;
  return invalid("the endpoint counted {} tokens in a prompt and {} after {} more words, which no tokenizer would",
                 prompt_tokens[plain_sample], prompt_tokens[longer_sample], kExtraWords);
}

}  // namespace miser::measure
