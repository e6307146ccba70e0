#include "loop/tune/lab/lab.h"

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <utility>

#include "core/base/words.h"
#include "core/run/scorer.h"
#include "loop/measure/client/request_body.h"
#include "loop/measure/client/service_client.h"

namespace miser::tune {
namespace {

constexpr size_t kQualityConcurrency = 8;  // conversations
constexpr int kApplicationClients = 4;     // likewise, unless the load has a number of its own
constexpr double kLeastAccuracy = 0.1;     // a lower untuned accuracy is too low to show a loss

// The reply to one turn.
struct Answer {
  std::optional<double> score;
  std::string text;
  Tokens tokens;         // that the model chose
  std::string spelling;  // those tokens decoded, which shows whether another model has the same vocabulary
  int agreed = 0;        // of the positions, those at which the model chose the forced token
  int positions = 0;     // of a forced reply
};
using Transcript = std::vector<Answer>;  // of a conversation

void to_json(Json& json, const Answer& answer) {
  json = {answer.score.value_or(-1), answer.text, answer.tokens, answer.spelling, answer.agreed, answer.positions};
}

void from_json(const Json& json, Answer& answer) {
  answer = {
      .text = json.at(1), .tokens = json.at(2), .spelling = json.at(3), .agreed = json.at(4), .positions = json.at(5)};
  if (json.at(0) >= 0) answer.score = json.at(0);
}

std::string transcript_key(const Config& config, int64_t conversation, const Experiment& experiment) {
  return fmt::format("{} {}", conversation, experiment.factory.space.unrestricted(config).key());
}

// One config's answers to some conversations.
class AnswerCollector {
 public:
  enum class Need { scores, tokens };

  // With a `reference`, which has a transcript for each conversation, every reply is teacher-forced to follow it.
  AnswerCollector(const Config& config, const Experiment& experiment,
                  const std::vector<Transcript>* reference = nullptr)
      : config_(config), experiment_(experiment), reference_(reference) {}

  Result<std::vector<Transcript>> collect(const Slice& slice, Need need) && {
    std::deque<Pending> waiting;
    for (int64_t turns = 0; turns < slice.requests;) {
      const int64_t index = slice.skip + std::ssize(transcripts_);
      measure::Conversation conversation = experiment_.workload.conversation({}, index);
      turns += conversation.turns();
      const std::string key =
          (reference_ != nullptr ? "forced " : "free ") + transcript_key(config_, index, experiment_);
      std::optional<Json> stored = experiment_.journal.get(key);
      if (!stored && need == Need::scores)
        stored = experiment_.journal.get("run " + transcript_key(config_, index, experiment_));
      if (!stored) waiting.push_back({transcripts_.size(), key, std::move(conversation)});
      transcripts_.push_back(stored ? stored->get<Transcript>() : Transcript());
    }
    if (!waiting.empty()) MISER_TRY(experiment_.application ? ask_application(waiting, slice, need) : ask(waiting));
    return std::move(transcripts_);
  }

 private:
  struct Pending {
    size_t transcript = 0;
    std::string key;
    measure::Conversation conversation;
    measure::Turn turn;
    Tokens forced;
  };

  Status ask(std::deque<Pending>& waiting) {
    MISER_ASSIGN(const Deployment deployment,
                 experiment_.factory.deploy(experiment_.factory.space.unrestricted(config_)));
    const base::TimePoint start = base::Clock::now();
    measure::PhaseProgress progress{.phase = {.name = "quality"}, .requests = std::ssize(waiting)};
    while (!waiting.empty()) {
      std::vector<api::Submission> requests;
      while (requests.size() < std::min(kQualityConcurrency, waiting.size())) {
        MISER_ASSIGN(api::Submission request, next_request(waiting[requests.size()], deployment));
        requests.push_back(std::move(request));
      }
      progress.open = std::ssize(requests);
      progress.elapsed_ms = base::to_ms(base::Clock::now() - start);
      experiment_.watcher.progress(progress);
      MISER_ASSIGN(const std::vector<WholeReply> replies,
                   ask_all(*deployment.service, std::move(requests), experiment_));
      for (size_t i = 0; i < replies.size(); ++i) {
        MISER_TRY(record_answer(waiting[i], replies[i], deployment));
        if (waiting[i].conversation.done())
          MISER_TRY(experiment_.journal.put(waiting[i].key, transcripts_[waiting[i].transcript]));
      }
      progress.ended += std::erase_if(waiting, [](const Pending& pending) { return pending.conversation.done(); });
    }
    return {};
  }

  // Asks the conversations from the first that waits to the last, and makes the application's model calls greedy.
  Status ask_application(const std::deque<Pending>& waiting, const Slice& slice, Need need) {
    const Application& application = *experiment_.application;
    const size_t first = waiting.front().transcript;
    const int count = static_cast<int>(waiting.back().transcript - first) + 1;
    measure::Workload workload = experiment_.workload.skipping(slice.skip + static_cast<int64_t>(first));
    // A new salt gets past the application's caches, but within the prompt it would change the words to compare.
    if (need == Need::scores || !measure::salts_prompts(application.target, {})) workload = workload.salted_anew();
    const measure::Load& timed = experiment_.plan.load;
    const int clients = timed.kind == measure::Load::Kind::closed ? timed.concurrency : kApplicationClients;
    measure::Plan plan{.cold_requests = 0,
                       .load = {.concurrency = std::min(clients, count), .requests = 0, .conversations = count}};
    std::vector<Transcript> answers;
    for (int i = 0; i < count; ++i)
      *plan.load.requests += std::ssize(answers.emplace_back(workload.conversation({}, i).turns()));
    const auto answer_to = [&](const run::Record& record) -> Answer& {
      return answers.at(static_cast<size_t>(record.conversation)).at(static_cast<size_t>(record.turn));
    };

    std::map<std::pair<int, int>, std::string> texts;  // by conversation and turn
    measure::Watcher watcher = experiment_.watcher;
    watcher.note = [](const std::string&) {};
    watcher.progress = [this](measure::PhaseProgress progress) {
      progress.phase = {.name = "quality"};
      experiment_.watcher.progress(progress);
    };
    watcher.reply = [&](const run::Record& record, const std::string& text) {
      texts[{record.conversation, record.turn}] = text;
    };
    MISER_ASSIGN(const Deployment deployment,
                 experiment_.factory.deploy(experiment_.factory.space.unrestricted(config_)));
    const Result<Application::Run> asked = application.load(deployment, {.greedy = true}, plan, workload, watcher);
    MISER_TRY(experiment_.go_on());
    if (!asked.ok()) return asked.error().within("quality cannot be compared");
    for (const run::Record& record : asked->run.requests) {
      // Any other failure may be the config's doing, and counts as a wrong answer.
      if (record.outcome == run::Outcome::connection || record.outcome == run::Outcome::timeout ||
          record.outcome == run::Outcome::refused) {
        return failure(ErrorKind::unavailable, "quality cannot be compared: {}", record.error);
      }
      answer_to(record) = {.score = record.score, .text = texts[{record.conversation, record.turn}]};
    }
    for (const Pending& pending : waiting) {
      transcripts_[pending.transcript] = std::move(answers[pending.transcript - first]);
      MISER_TRY(experiment_.journal.put(pending.key, transcripts_[pending.transcript]));
    }
    return {};
  }

  Result<api::Submission> next_request(Pending& pending, const Deployment& deployment) {
    const size_t turn = transcripts_[pending.transcript].size();
    const Transcript& earlier =
        reference_ != nullptr ? (*reference_)[pending.transcript] : transcripts_[pending.transcript];
    pending.turn = pending.conversation.next(turn == 0 ? "" : earlier[turn - 1].text);
    MISER_ASSIGN(std::vector<api::Submission> requests,
                 measure::requests_of(experiment_.target, pending.turn.call, deployment.service->card().remote));
    auto& [envelope, request] = requests.front();
    request.choices = 1;
    request.sampling.temperature = 0;
    request.sampling.seed = pending.transcript;
    envelope.deadline = envelope.timeout = std::nullopt;
    if (deployment.executor == nullptr) {
      request.unknown.erase("n");
      return std::move(requests.front());
    }
    if (reference_ != nullptr) {
      const Answer& expected = earlier[turn];
      const Result<std::string> spelling = deployment.service->tokenizer().detokenize(expected.tokens);
      const bool same_vocabulary = spelling.ok() && base::to_text(*spelling) == expected.spelling;
      MISER_ASSIGN(api::Tokenized forced, same_vocabulary
                                              ? api::Tokenized{expected.tokens}
                                              : deployment.service->tokenizer().tokenize(expected.text, {}));
      pending.forced = std::move(forced.ids);
      request.max_tokens = std::max<int>(1, static_cast<int>(pending.forced.size()));
      request.prediction = expected.text;
    }
    deployment.executor->force(pending.transcript, pending.forced);
    return std::move(requests.front());
  }

  // A position that a shortened reply never reaches counts as a disagreement.
  Status record_answer(const Pending& pending, const WholeReply& reply, const Deployment& deployment) {
    Answer& answer = transcripts_[pending.transcript].emplace_back(Answer{.text = reply.text});
    if (deployment.executor != nullptr) {
      answer.tokens = deployment.executor->take_choices(pending.transcript, reply.usage.completion_tokens);
      MISER_ASSIGN(const std::string spelling, deployment.service->tokenizer().detokenize(answer.tokens));
      answer.spelling = base::to_text(spelling);
    } else if (reply.error && reply.error->kind != ErrorKind::invalid) {
      return reply.error->within("quality cannot be compared");
    }
    answer.positions = static_cast<int>(pending.forced.size());
    for (size_t i = 0; i < std::min(answer.tokens.size(), pending.forced.size()); ++i) {
      answer.agreed += answer.tokens[i] == pending.forced[i] ? 1 : 0;
    }
    if (!pending.turn.scorer) return {};
    MISER_ASSIGN(answer.score, reply.error ? 0.0 : run::score(*pending.turn.scorer, pending.turn.answers, reply.text));
    return {};
  }

  const Config& config_;
  const Experiment& experiment_;
  const std::vector<Transcript>* reference_;
  std::vector<Transcript> transcripts_;
};

std::deque<run::Record> scored_records(const std::vector<Transcript>& transcripts) {
  std::deque<run::Record> records;
  for (const Transcript& transcript : transcripts) {
    for (const Answer& answer : transcript) {
      if (answer.score) records.push_back({.score = answer.score, .task = std::ssize(records)});
    }
  }
  return records;
}

run::Records pointers_to(const std::deque<run::Record>& records) {
  run::Records pointers;
  for (const run::Record& record : records) pointers.push_back(&record);
  return pointers;
}

// Sets `after` to the share of `count` that agrees.
Result<Quality> with_share(Quality quality, double same) {
  if (quality.count == 0) return invalid("quality cannot be compared: the untuned server answers no request");
  quality.after = same / quality.count;
  return quality;
}

Result<Quality> compare_words(const std::vector<Transcript>& reference, const std::vector<Transcript>& transcripts) {
  Quality quality{.kind = Quality::Kind::wording};
  int64_t same = 0;
  for (size_t transcript = 0; transcript < reference.size(); ++transcript) {
    for (size_t turn = 0; turn < reference[transcript].size(); ++turn) {
      const std::vector<std::string> words = base::split(reference[transcript][turn].text, ' ');
      same += std::ranges::mismatch(words, base::split(transcripts[transcript][turn].text, ' ')).in1 - words.begin();
      quality.count += static_cast<int>(words.size());
    }
  }
  return with_share(quality, static_cast<double>(same));
}

Result<Quality> compare_tokens(const Config& untuned, const Config& config, const Slice& slice,
                               const Experiment& experiment) {
  MISER_ASSIGN(const std::vector<Transcript> reference,
               AnswerCollector(untuned, experiment).collect(slice, AnswerCollector::Need::tokens));
  const bool can_force = experiment.knows_engine();
  MISER_ASSIGN(const std::vector<Transcript> transcripts,
               AnswerCollector(config, experiment, can_force ? &reference : nullptr)
                   .collect(slice, AnswerCollector::Need::tokens));
  if (!can_force) return compare_words(reference, transcripts);
  Quality quality{.kind = Quality::Kind::agreement};
  double agreed = 0;
  for (const Transcript& transcript : transcripts) {
    for (const Answer& answer : transcript) {
      agreed += answer.agreed;
      quality.count += answer.positions;
    }
  }
  return with_share(quality, agreed);
}

}  // namespace

Result<std::vector<WholeReply>> ask_all(api::Service& service, std::vector<api::Submission> requests,
                                        const Experiment& experiment) {
  std::vector<WholeReply> replies(requests.size());
  std::vector<std::promise<void>> endings(requests.size());
  std::vector<api::Ticket> tickets;
  tickets.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto collect = [&reply = replies[i], &ending = endings[i]](const api::Event& event) {
      if (const auto* delta = std::get_if<api::Delta>(&event)) {
        reply.text += delta->text;
      } else if (const auto* finished = std::get_if<api::Finished>(&event)) {
        reply.usage = finished->usage;
        ending.set_value();
      } else if (const auto* failed = std::get_if<api::Failed>(&event)) {
        reply.error = failed->error;
        ending.set_value();
      }
    };
    tickets.push_back(service.submit(std::move(requests[i].envelope), std::move(requests[i].request), collect));
  }
  for (std::promise<void>& ending : endings) {
    const std::future<void> ended = ending.get_future();
    while (ended.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) MISER_TRY(experiment.go_on());
  }
  tickets.clear();
  return replies;
}

Result<Quality> compare_quality(const Config& untuned, const Config& config, const Slice& slice,
                                const Experiment& experiment) {
  if (experiment.workload.scorer().empty()) return compare_tokens(untuned, config, slice, experiment);
  MISER_ASSIGN(const std::vector<Transcript> reference,
               AnswerCollector(untuned, experiment).collect(slice, AnswerCollector::Need::scores));
  const std::deque<run::Record> before = scored_records(reference);
  const std::optional<run::Accuracy> accuracy = run::accuracy_of(pointers_to(before));
  if (accuracy && accuracy->overall.mean >= kLeastAccuracy) {
    MISER_ASSIGN(const std::vector<Transcript> transcripts,
                 AnswerCollector(config, experiment).collect(slice, AnswerCollector::Need::scores));
    const std::deque<run::Record> after = scored_records(transcripts);
    const run::ScoreChange change =
        run::compare_accuracy(pointers_to(before), pointers_to(after)).value_or(run::AccuracyChange()).overall;
    return Quality{.before = change.before.mean,
                   .after = change.after.mean,
                   .count = change.after.tasks,
                   .interval = change.interval};
  }
  MISER_ASSIGN(Quality quality, compare_tokens(untuned, config, slice, experiment));
  if (accuracy) quality.low_accuracy = accuracy->overall.mean;
  return quality;
}

Status keep_scores(const Trial& trial, const api::ModelCard& model, const Experiment& experiment) {
  for (const run::Record& record : trial.run->requests) {
    if (!record.score || record.outcome != run::Outcome::ok) continue;
    const int64_t index = trial.slice.skip + record.conversation;
    measure::Conversation conversation = experiment.workload.conversation({}, index);
    if (conversation.turns() > 1) continue;
    if (!experiment.application) {
      MISER_ASSIGN(const std::vector<api::Submission> requests,
                   measure::requests_of(experiment.target, conversation.next().call, model.remote));
      if (!is_greedy(requests.front().request, model)) continue;
    }
    MISER_TRY(
        experiment.journal.put("run " + transcript_key(trial.config, index, experiment), Transcript{{record.score}}));
  }
  return {};
}

}  // namespace miser::tune
