#include "loop/measure/workload/built_in.h"

#include <algorithm>
#include <array>

#include "loop/measure/workload/agent_tools.h"
#include "loop/measure/workload/dice.h"
#include "loop/measure/workload/prose.h"

namespace miser::measure {
namespace {

// What fills a first prompt between the system message and the question.
enum class Filling { history, passages, article, task };

// Lengths are in tokens. With these, no prompt and its reply pass 3,000.
struct Genre {
  std::string_view name;
  int weight;  // in `mixed`, out of 100
  Filling filling;
  std::string_view persona;
  std::string_view request;  // ends each question, so that a model which may stop early still has much to say
  int shared;
  Range prompt;
  Range question;  // and each later turn's
  Range output;
  Range turns;
};

// clang-format off
constexpr std::array<Genre, 5> kGenres = {{
    {"chat", 45, Filling::history, "You are a helpful assistant.", " Tell me all about this.",
     64, {128, 384}, {20, 56}, {32, 128}, {1, 1}},
    {"rag", 20, Filling::passages, "Answer from the sources, and name them.", " What do the sources say about this?",
     128, {800, 1600}, {20, 36}, {32, 96}, {1, 1}},
    {"summarize", 10, Filling::article, "You write clear summaries.", " Write a full summary with this in mind.",
     32, {1200, 2400}, {20, 28}, {64, 160}, {1, 1}},
    {"agent", 10, Filling::task, "Use the tools to finish the task.", " Find out why, step by step.",
     768, {820, 900}, {20, 56}, {24, 64}, {2, 4}},
    {"voice", 15, Filling::history, "You speak on the phone, in plain words.", " What now?",
     96, {128, 256}, {12, 24}, {16, 48}, {1, 1}},
}};
// clang-format on
constexpr std::string_view kMixedName = "mixed";
constexpr Range kPassageTokens = {96, 224};
constexpr Range kToolResultTokens = {64, 256};

Result<Genre> adjusted(Genre genre, const WorkloadOptions& options) {
  if (options.prompt_tokens) {
    genre.prompt = *options.prompt_tokens;
    genre.shared = options.shared_prefix.value_or(std::min(genre.shared, genre.prompt.low / 2));
    if (genre.shared >= genre.prompt.low) {
      return failure(ErrorKind::usage,
                     "--shared-prefix {} is a part of the prompt, so it must be below --prompt-tokens {}", genre.shared,
                     genre.prompt.text());
    }
  } else if (options.shared_prefix) {
    const int more = *options.shared_prefix - std::exchange(genre.shared, *options.shared_prefix);
    genre.prompt = {genre.prompt.low + more, genre.prompt.high + more};
  }
  if (options.max_tokens) genre.output = {*options.max_tokens, *options.max_tokens};
  genre.turns = options.turns.value_or(genre.turns);
  return genre;
}

// Writes one conversation.
class Playwright {
 public:
  Playwright(const Genre& genre, const Draw& draw)
      : genre_(genre), calibration_(draw.calibration), lengths_(draw.shape), seeds_(draw.text) {}

  Script write(uint64_t shared_seed) {
    Script script{.tag = std::string(genre_.name), .planned = true};
    if (genre_.filling == Filling::task) {
      script.tools = agent_tools();
      script.tools_tokens = calibration_.tools;
    }
    // Drawn before the first prompt, which rolls the dice more or less often with the calibration.
    const int prompt_tokens = lengths_.within(genre_.prompt);
    script.steps.resize(lengths_.within(genre_.turns));
    for (size_t turn = 0; turn < script.steps.size(); ++turn) {
      Step& step = script.steps[turn];
      if (turn > 0) step = follow_up(static_cast<int>(turn));
      step.max_tokens = lengths_.within(genre_.output);
      step.exact_length = true;
    }
    std::vector<Part>& first = script.steps[0].parts;
    if (genre_.shared > 0) first.push_back(system(shared_seed, genre_.shared - script.tools_tokens));
    const double used = calibration_.per_request + script.tools_tokens + (first.empty() ? 0 : first[0].tokens);
    fill(first, prompt_tokens - used);
    return script;
  }

 private:
  Part system(uint64_t seed, double tokens) const {
    Draft draft("system", calibration_);
    if (draft.room(tokens) > Draft::words_in(genre_.persona)) draft.say(genre_.persona);
    return draft.prose(seed, draft.room(tokens)).finish();
  }

  // Brings the draft to `tokens`.
  Part ask(Draft draft, double tokens) {
    const int words = draft.room(tokens);
    const int fixed = Draft::words_in(genre_.request);
    if (words < 2 * fixed) return draft.prose(seeds_.next(), words).finish();
    return draft.prose(seeds_.next(), words - fixed).say(genre_.request).finish();
  }

  Step follow_up(int turn) {
    if (genre_.filling == Filling::task) {
      return {.parts = tool_round(turn, seeds_.next(), lengths_.within(kToolResultTokens), calibration_),
              .hears_reply = false};
    }
    Draft draft("user", calibration_);
    const int question = lengths_.within(genre_.question);
    const int retrieved = genre_.filling == Filling::passages ? lengths_.within(kPassageTokens) : 0;
    add_passages(draft, retrieved);
    return {.parts = {ask(std::move(draft), retrieved + question)}};
  }

  void add_passages(Draft& draft, double tokens) {
    constexpr std::string_view kLabel = "Source:";
    constexpr int kLeastWords = 12;
    const int frame = Draft::words_in(kLabel) + 1;
    while (draft.room(tokens) >= kLeastWords) {
      const int left = draft.room(tokens) - frame;
      const int words = genre_.filling == Filling::article ? left : std::min(left, lengths_.within(kPassageTokens));
      draft.say(kLabel).document(seeds_.next(), words).say("\n");
    }
  }

  // Earlier exchanges, as many as fit. Returns their tokens.
  double add_history(std::vector<Part>& parts, double tokens) {
    constexpr Range kAnswerTokens = {32, 96};
    double used = 0;
    for (int asked = lengths_.within(genre_.question); tokens - used >= asked + kAnswerTokens.low;
         asked = lengths_.within(genre_.question)) {
      used += parts.emplace_back(ask(Draft("user", calibration_), asked)).tokens;
      const double left = tokens - used;
      const double answer = left <= 2 * kAnswerTokens.high ? left : lengths_.within(kAnswerTokens);
      used += parts.emplace_back(prose_part("assistant", seeds_.next(), answer, calibration_)).tokens;
    }
    return used;
  }

  void fill(std::vector<Part>& parts, double tokens) {
    const double before_question = tokens - lengths_.within(genre_.question);
    Draft last("user", calibration_);
    if (genre_.filling == Filling::history) {
      tokens -= add_history(parts, before_question);
    } else if (genre_.filling != Filling::task) {
      add_passages(last, before_question);
    }
    parts.push_back(ask(std::move(last), tokens));
  }

  const Genre& genre_;
  Calibration calibration_;
  Dice lengths_;
  Dice seeds_;
};

class BuiltInSource final : public Source {
 public:
  BuiltInSource(std::vector<Genre> genres, uint64_t seed) : genres_(std::move(genres)), seed_(seed) {
    for (const Genre& genre : genres_) {
      weights_ += genre.weight;
      facts.system |= genre.shared > 0;
      facts.tools |= genre.filling == Filling::task;
    }
    // The text itself, so that the digest changes if a later version writes other prompts.
    constexpr uint64_t kSampled = 16;
    for (uint64_t i = 0; i < kSampled; ++i) facts.digest = digest_of(script({.shape = i, .text = i}), facts.digest);
  }

  Script script(const Draw& draw) const override {
    auto ticket = static_cast<int>(Dice(mixed(draw.shape, "genre")).below(weights_));
    const Genre* genre = genres_.data();
    for (; ticket >= genre->weight; ++genre) ticket -= genre->weight;
    return Playwright(*genre, draw).write(mixed(seed_, genre->name));
  }

 private:
  std::vector<Genre> genres_;
  uint64_t seed_;
  int weights_ = 0;
};

}  // namespace

std::vector<std::string> built_in_names() {
  std::vector<std::string> names;
  names.reserve(kGenres.size() + 1);
  for (const Genre& genre : kGenres) names.emplace_back(genre.name);
  names.emplace_back(kMixedName);
  return names;
}

Result<std::shared_ptr<Source>> built_in_source(const WorkloadOptions& options) {
  std::vector<Genre> genres;
  std::vector<std::string> notes;
  for (const Genre& genre : kGenres) {
    if (options.source != genre.name && options.source != kMixedName) continue;
    MISER_ASSIGN(const Genre wanted, adjusted(genre, options));
    genres.push_back(wanted);
    const double tools = options.calibration.value_or(Calibration()).tools;
    if (genre.filling == Filling::task &&
        std::min(wanted.prompt.low, options.shared_prefix.value_or(genre.shared)) < tools) {
      notes.push_back(fmt::format(
          "The agent's tools take about {:.0f} tokens, so its prompts have and share at least that many.", tools));
    }
  }
  const auto source = std::make_shared<BuiltInSource>(std::move(genres), options.seed);
  source->facts.notes = std::move(notes);
  return source;
}

}  // namespace miser::measure
