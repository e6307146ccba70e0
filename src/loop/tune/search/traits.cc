// What a workload's requests are like, which decides the levers that can help it.

#include <algorithm>
#include <array>
#include <cmath>
#include <future>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <variant>

#include "core/base/words.h"
#include "core/run/timing.h"
#include "core/run/units.h"
#include "loop/measure/client/service_client.h"
#include "loop/measure/workload/prompt_shape.h"
#include "loop/tune/search/levers.h"
#include "serving/policy/cache/request_key.h"
#include "serving/policy/cache/response_cache.h"
#include "serving/policy/context/messages.h"
#include "serving/policy/context/passages.h"

namespace miser::tune {
namespace {

constexpr int64_t kMostSurveyed = 1000;
constexpr std::array<std::string_view, 2> kUsualDelimiters = {"\n---\n", "\n\n"};
constexpr int kFewestDelimited = 3;
constexpr size_t kShortestOpening = 200;  // in bytes; about a page of tokens and a half
constexpr double kLeastOpeningShare = 0.1;

int most_documents(const std::vector<api::Chat>& chats, std::string_view delimiter) {
  size_t most = 0;
  for (const api::Chat& chat : chats) {
    most = std::max(most, chat.documents.size());
    for (const Json& message : chat.messages) {
      if (const auto found = policy::documents_in(message, delimiter); found.ok()) most = std::max(most, found->size());
    }
  }
  return static_cast<int>(most);
}

void find_documents(const std::vector<api::Chat>& chats, const Config& config, bool mostly_pasted, Traits& traits) {
  const std::string given = config.text("document-delimiter");
  traits.documents = most_documents(chats, given);
  if (traits.documents > 1 || !given.empty() || !mostly_pasted) return;
  for (const std::string_view delimiter : kUsualDelimiters) {
    const int count = most_documents(chats, delimiter);
    if (count < kFewestDelimited) continue;
    traits.documents = count;
    traits.delimiter = delimiter;
    return;
  }
}

// Only instructions and tools: what is pinned is shared among all API keys, so it must not be a user's own text.
std::string shared_openings(const std::vector<api::Chat>& chats) {
  struct Opening {
    const api::Chat* first = nullptr;
    std::string_view text;
    double count = 0;
  };
  std::map<std::string, Opening> openings;
  for (const api::Chat& chat : chats) {
    if (chat.messages.empty() || !policy::is_instruction(chat.messages[0])) continue;
    const std::string_view text = policy::content_of(chat.messages[0]);
    const std::string tools = base::to_text(chat.tools);
    if (text.size() + tools.size() < kShortestOpening) continue;
    Opening& opening =
        openings.try_emplace(tools + std::string(text.substr(0, kShortestOpening)), &chat, text).first->second;
    size_t common = std::ranges::mismatch(opening.text, text).in1 - opening.text.begin();
    while (common > 0 && common < text.size() && (text[common] & 0xc0) == 0x80) --common;
    opening.text = text.substr(0, common);
    ++opening.count;
  }
  std::string lines;
  for (const auto& [start, opening] : openings) {
    if (opening.count < std::max(2.0, kLeastOpeningShare * static_cast<double>(chats.size()))) continue;
    const api::Chat& chat = *opening.first;
    Json request = {{"messages",
                     {{{"role", policy::role_of(chat.messages[0])}, {"content", opening.text}},
                      {{"role", "user"}, {"content", ""}}}}};
    if (!chat.tools.empty()) request["tools"] = chat.tools;
    if (!chat.template_options.empty()) request["chat_template_kwargs"] = chat.template_options;
    lines += base::to_text(request) + "\n";
  }
  return lines;
}

// A model that has a card and answers nothing.
class CardOnlyModel final : public api::Service {
 public:
  explicit CardOnlyModel(api::ModelCard described) : card_(std::move(described)) {}

  const api::ModelCard& card() const override { return card_; }
  api::Load load() const override { return {}; }
  api::Ticket submit(api::Envelope, api::Task, api::Sink sink) override {
    return api::refuse(sink, api::wrong_model(card_));
  }
  const api::TokenizerService& tokenizer() const override { return tokenizer_; }

 private:
  api::ModelCard card_;
  api::NoTokenizer tokenizer_{api::wrong_model(card_)};
};

// Asks an empty cache for a stored reply. Its refusal tells a request that it would store from one that it lets by.
bool would_store(policy::ResponseCache& cache, api::Submission submission) {
  if (submission.envelope.cache_control.no_store) return false;
  submission.envelope.cache_control.only_if_cached = true;
  const auto use = std::make_shared<std::promise<api::CacheUse>>();
  std::future<api::CacheUse> told = use->get_future();
  const api::Ticket ticket =
      cache.submit(std::move(submission.envelope), std::move(submission.request), [use](const api::Event& event) {
        if (const auto* refusal = std::get_if<api::Failed>(&event)) use->set_value(refusal->cache);
      });
  return told.get() == api::CacheUse::miss;
}

// Gathers the traits of requests, one at a time.
class Survey {
 public:
  Survey(const Config& config, const api::ModelCard& model)
      : cache_(std::make_shared<CardOnlyModel>(model),
               std::make_shared<policy::ResponseStore>(policy::ResponseStore::Limits()),
               config.values.contains("response-cache-sampled") && config.on("response-cache-sampled")) {}

  void add(api::Submission submission, const run::PromptShape& shape) {
    auto& [envelope, request] = submission;
    const bool is_repeat = !keys_.insert(policy::request_key({}, envelope, request)).second;
    if (is_repeat) (would_store(cache_, submission) ? traits_.repeats : traits_.unstored_repeats) = true;
    pasted_ += shape.documents;
    bytes_ += shape.total() - shape.system;
    traits_.history |= shape.history > 0;
    traits_.priorities |= envelope.tier == api::Tier::priority;
    if (auto* chat = std::get_if<api::Chat>(&request.prompt)) chats_.push_back(std::move(*chat));
  }

  bool empty() const { return keys_.empty(); }

  Traits traits(const Config& config) && {
    find_documents(chats_, config, 2 * pasted_ > bytes_, traits_);
    traits_.openings = shared_openings(chats_);
    return std::move(traits_);
  }

 private:
  policy::ResponseCache cache_;
  Traits traits_;
  std::vector<api::Chat> chats_;
  std::set<policy::Digest> keys_;
  int64_t pasted_ = 0;
  int64_t bytes_ = 0;
};

run::PromptShape shape_of_prompt(const api::Prompt& prompt) {
  const auto* chat = std::get_if<api::Chat>(&prompt);
  if (chat == nullptr) return {};
  std::vector<measure::Part> parts;
  for (const Json& message : chat->messages) {
    parts.push_back(
        measure::part_of({std::string(policy::role_of(message)), std::string(policy::content_of(message))}));
  }
  return measure::shape_of(parts, "");
}

}  // namespace

Result<Traits> traits_of(const measure::Workload& workload, const measure::Target& target, int64_t requests,
                         const Config& config, const api::ModelCard& model) {
  Survey survey(config, model);
  int64_t left = std::min(requests, kMostSurveyed);
  std::optional<Error> problem;
  for (int64_t index = 0; left > 0; ++index) {
    for (measure::Conversation conversation = workload.conversation({}, index); !conversation.done(); --left) {
      const measure::Turn turn = conversation.next();
      Result<std::vector<api::Submission>> parsed = measure::requests_of(
          target, turn.call, config.values.contains("upstream") ? std::optional(api::Features()) : std::nullopt);
      if (parsed.ok()) {
        survey.add(std::move(parsed->front()), turn.record.prompt);
      } else {
        problem = parsed.error();
      }
    }
  }
  if (survey.empty() && problem) return problem->within("the server would refuse every request");
  return std::move(survey).traits(config);
}

Traits traits_of(std::vector<api::Submission> requests, const Config& config, const api::ModelCard& model) {
  Survey survey(config, model);
  for (api::Submission& each : requests) {
    const run::PromptShape shape = shape_of_prompt(each.request.prompt);
    survey.add(std::move(each), shape);
  }
  return std::move(survey).traits(config);
}

Extents extents_of(const std::vector<run::Record>& requests, int context) {
  Extents extents;
  std::vector<double> firsts;
  for (const run::Record& record : requests) {
    if (const run::Ms first = run::ttft(record)) firsts.push_back(*first);
    const bool overflowed = record.error_code == "context_length_exceeded";
    extents.longest_prompt = std::max(extents.longest_prompt, overflowed ? context : record.tokens.prompt.value_or(0));
    extents.longest_reply = std::max(extents.longest_reply, record.tokens.output.value_or(0));
  }
  if (firsts.empty()) return extents;
  std::ranges::sort(firsts);
  extents.median_first_ms = firsts[firsts.size() / 2];
  extents.slow_first_ms = firsts[firsts.size() * 97 / 100];
  return extents;
}

}  // namespace miser::tune
