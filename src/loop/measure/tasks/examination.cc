#include "loop/measure/tasks/examination.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/base/words.h"
#include "core/run/answer_text.h"
#include "loop/measure/recorder.h"
#include "loop/measure/workload/lines.h"

namespace miser::measure {
namespace {

constexpr int kRetries = 5;
constexpr double kFirstRetryMs = 500;  // each later pause is twice as long
constexpr size_t kShownQuestionBytes = 300;

// After any passage. Starts between characters.
std::string question_in(const Call& call) {
  std::string_view text = call.messages.empty() ? std::string_view() : call.messages.back().content;
  if (text.size() <= kShownQuestionBytes) return std::string(text);
  text.remove_prefix(text.size() - kShownQuestionBytes);
  if (const size_t gap = base::trimmed(text).rfind("\n\n"); gap != std::string_view::npos) {
    text = base::trimmed(base::trimmed(text).substr(gap));
  }
  while (!text.empty() && (text[0] & 0xc0) == 0x80) text.remove_prefix(1);
  return "…" + std::string(text);
}

class Examination {
 public:
  Examination(Client& client, const TaskSet& tasks, const Watcher& watcher)
      : tasks_(tasks), watcher_(watcher), recorder_(client, {}, {}, watcher_) {
    // The recorder would count a request again each time that it is sent.
    watcher_.progress = [this, &watcher](Progress progress) {
      progress.ended = ended_;
      progress.failed = failed_;
      watcher.progress(progress);
    };
  }

  Result<run::Answers> take(int concurrency) && {
    recorder_.begin({.concurrency = concurrency}, tasks_.requests());
    for (int i = 0; i < concurrency; ++i) begin_entry();
    recorder_.wait();
    MISER_TRY(recorder_.status());
    MISER_TRY(status_);
    if (recorder_.run().stopped == "errors") return invalid("the endpoint stopped answering: {}", last_error_);
    if (ended_ > 0 && failed_ == ended_) return invalid("every request failed: {}", last_error_);
    std::ranges::stable_sort(answers_.replies, {}, [](const run::TaskReply& each) { return each.record.conversation; });
    answers_.stopped = ended_ < tasks_.requests();
    return std::move(answers_);
  }

 private:
  struct Sitting {
    size_t entry = 0;
    Conversation conversation;
    Turn turn;
    int retries = 0;
  };
  using SittingPointer = std::shared_ptr<Sitting>;

  void begin_entry() {
    if (next_ == tasks_.entries.size()) return;
    const auto sitting = std::make_shared<Sitting>(Sitting{next_, {tasks_.entries[next_].script, "", {}}});
    ++next_;
    sitting->turn = sitting->conversation.next();
    send(sitting, 0);
  }

  void send(const SittingPointer& sitting, double pause_ms) {
    recorder_.at(recorder_.now() + pause_ms, [this, sitting] {
      const Turn unscored{sitting->turn.call, sitting->turn.record};
      recorder_.send(unscored, recorder_.now(), [this, sitting](const Reply& reply) { hear(sitting, reply); });
    });
  }

  void hear(const SittingPointer& sitting, Reply reply) {
    run::Record& record = reply.record;
    recorder_.discard();
    if (record.outcome == run::Outcome::interrupted) return;
    if (record.outcome == run::Outcome::refused && sitting->retries < kRetries) {
      return send(sitting, std::ldexp(kFirstRetryMs, sitting->retries++));
    }
    // A model that chooses to say nothing has answered, wrongly.
    if (record.outcome == run::Outcome::empty && !record.finish_reason.empty()) {
      record.outcome = run::Outcome::ok;
      record.error.clear();
    }
    keep(*sitting, reply);
    // The turns after a failure fail with it, since their prompts would lack its reply.
    while (!sitting->conversation.done()) {
      sitting->turn = sitting->conversation.next(reply.text.empty() ? " " : reply.text);
      sitting->retries = 0;
      if (run::succeeded(record)) return send(sitting, 0);
      keep(*sitting, reply);
    }
    const bool hopeless = failed_ >= Recorder::kFailuresOfDeadEndpoint || record.outcome == run::Outcome::refused;
    if (failed_ == ended_ && hopeless) return give_up(invalid("every request failed: {}", last_error_));
    begin_entry();
  }

  void keep(const Sitting& sitting, const Reply& reply) {
    const auto& [file, script] = tasks_.entries[sitting.entry];
    const Turn& turn = sitting.turn;
    ++ended_;
    if (run::failed(reply.record)) {
      ++failed_;
      last_error_ = reply.record.error;
    }
    if (!turn.scorer) return;
    const Result<double> score = run::failed(reply.record) ? 0.0 : run::score(*turn.scorer, turn.answers, reply.text);
    if (!score.ok()) return give_up(at_line(script.line, score.error()).within(file));
    run::Record record = reply.record;
    record.conversation = static_cast<int>(sitting.entry);
    record.turn = turn.record.turn;
    record.task = turn.record.task;
    record.score = *score;
    answers_.replies.push_back({file, script.line, question_in(turn.call), *turn.scorer, turn.answers,
                                std::string(run::without_reasoning(reply.text)), std::move(record)});
  }

  void give_up(Error error) {
    if (status_.ok()) status_ = std::move(error);
    recorder_.end_sending();
  }

  const TaskSet& tasks_;
  Watcher watcher_;
  Recorder recorder_;
  run::Answers answers_;
  Status status_;
  size_t next_ = 0;
  int64_t ended_ = 0;
  int64_t failed_ = 0;
  std::string last_error_;
};

}  // namespace

Result<run::Answers> examine(Client& client, const TaskSet& tasks, int concurrency, const Watcher& watcher) {
  return Examination(client, tasks, watcher).take(concurrency);
}

}  // namespace miser::measure
