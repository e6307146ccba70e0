#include "loop/measure/recorder.h"

#include <algorithm>
#include <utility>

#include "core/run/timing.h"

namespace miser::measure {
namespace {

constexpr double kScrapeEveryMs = 500;
constexpr double kSettleMs = 200;
constexpr double kLongestSettleMs = 10'000;  // other people's requests may keep a server busy for ever
constexpr size_t kLatestTtfts = 32;

bool shows_work(const run::MetricsSample& sample) {
  return std::ranges::any_of(sample.values, [](const auto& entry) {
    return (entry.first == "running" || entry.first == "waiting") && entry.second > 0;
  });
}

}  // namespace

Recorder::Recorder(Client& client, const ServerFacts& facts, const Plan& plan, const Watcher& watcher)
    : client_(client),
      watcher_(watcher),
      has_metrics_(facts.has_metrics),
      scored_(plan.scored),
      budget_(plan.prices, plan.max_cost) {
  run_.endpoint = facts.endpoint;
  run_.prices = plan.prices;
}

double Recorder::begin(run::Phase phase, std::optional<int64_t> requests, run::Ms duration) {
  if (phase.kind == run::Phase::Kind::load) {
    read_metrics();
    wait();
  }
  phase.start = phase.sending_end = now();
  progress_ = {.phase = std::move(phase), .requests = requests, .duration = duration};
  latest_ttfts_.clear();
  sending_ = !stopped();
  return progress_.phase.start;
}

run::Phase* Recorder::end() {
  wait();
  if (ended_.empty()) return nullptr;
  if (progress_.phase.kind == run::Phase::Kind::load) {
    read_metrics();
    wait();
  }
  score_replies();
  std::ranges::stable_sort(ended_, {}, [](const run::Record& r) { return std::pair(r.planned, r.conversation); });
  progress_.phase.sending_end = ended_.back().planned;
  std::ranges::move(ended_, std::back_inserter(run_.requests));
  ended_.clear();
  sending_ = !stopped();
  return &run_.phases.emplace_back(progress_.phase);
}

void Recorder::send(const Turn& turn, double planned, Done done) {
  if (!sending_) return;
  run::Tokens tokens = planned_tokens(turn);
  if (run_.endpoint.api == "embeddings") tokens.output = 0;
  const std::optional<double> reserved = budget_.reserve(tokens, now());
  if (!reserved) {
    stop("max_cost", false);
    return;
  }

  run::Record record = turn.record;
  record.phase = static_cast<int>(run_.phases.size());
  record.planned = planned;
  record.prompt.repeated = prefixes_.add(turn.call);
  std::optional<Unscored> unscored;
  if (scored_ && turn.scorer) unscored = {*turn.scorer, turn.answers};
  if (!scored_) record.task.reset();
  ++progress_.open;
  client_.start(
      turn.call, std::move(record),
      [this, tokens, cost = *reserved, unscored = std::move(unscored), done = std::move(done)](Reply reply) mutable {
        --progress_.open;
        budget_.settle(cost, tokens, reply.record);
        note_reply(reply);
        done(reply);
        if (unscored) {
          unscored->reply = std::move(reply.text);
          unscored->record = ended_.size();
          unscored_.push_back(*std::move(unscored));
        }
        ended_.push_back(std::move(reply.record));
        wake_if_idle();
      });
}

void Recorder::score_replies() {
  std::vector<Error> problems;
  for (const auto& [scorer, answers, reply, index] : std::exchange(unscored_, {})) {
    run::Record& record = ended_[index];
    if (run::failed(record)) record.score = 0;
    if (!run::succeeded(record)) continue;
    const Result<double> score = run::score(scorer, answers, reply);
    record.score = score.ok() ? *score : 0;
    if (!score.ok()) problems.push_back(score.error());
  }
  if (problems.empty()) return;
  watcher_.note(
      fmt::format("{} replies could not be scored, and count as wrong: {}", problems.size(), problems[0].message));
}

void Recorder::note_reply(const Reply& reply) {
  const run::Record& record = reply.record;
  watcher_.reply(record, reply.text);
  ++progress_.ended;
  if (run::failed(record)) ++progress_.failed;
  if (const run::Ms ttft = run::ttft(record)) latest_ttfts_.push_back(*ttft);
  if (latest_ttfts_.size() > kLatestTtfts) latest_ttfts_.pop_front();
  any_succeeded_ |= run::succeeded(record);

  const bool dead = reply.hopeless || record.outcome == run::Outcome::connection;
  dead_failures_ = dead ? dead_failures_ + 1 : 0;
  if (dead && !any_succeeded_ && run_.requests.empty() && ended_.empty()) {
    status_ = failure(ErrorKind::unavailable, "{}", record.error);
    stop("errors", true);
  }
  // An endpoint that still holds older requests open is overloaded, not dead.
  if (dead_failures_ >= kFailuresOfDeadEndpoint && progress_.open == 0) stop("errors", false);
}

void Recorder::at(double moment, std::function<void()> action) {
  if (!sending_) return;
  const uint64_t key = next_due_++;
  due_[key] = client_.at(moment, [this, key, action = std::move(action)] {
    due_.erase(key);
    action();
    wake_if_idle();
  });
}

void Recorder::end_sending() {
  sending_ = false;
  for (const auto& [key, timer] : due_) client_.cancel(timer);
  due_.clear();
}

void Recorder::stop(std::string_view reason, bool hang_up) {
  if (!stopped()) run_.stopped = reason;
  end_sending();
  if (hang_up) client_.interrupt();
}

void Recorder::wake_if_idle() {
  if (progress_.open == 0 && due_.empty() && (!scraping_ || stopped())) client_.stop();
}

void Recorder::wait() {
  while (progress_.open > 0 || !due_.empty() || (scraping_ && !stopped())) {
    ticker_ = client_.at(now() + watcher_.every_ms, [this] { tick(); });
    client_.run();
    client_.cancel(ticker_);
  }
  if (watcher_.stop()) stop("interrupt", false);
}

void Recorder::tick() {
  ticker_ = client_.at(now() + watcher_.every_ms, [this] { tick(); });
  if (watcher_.stop()) stop("interrupt", true);
  if (budget_.exceeded(now())) stop("max_cost", true);
  const bool loaded = progress_.phase.kind == run::Phase::Kind::load;
  if (loaded && now() - scraped_at_ >= kScrapeEveryMs) read_metrics();

  progress_.elapsed_ms = now() - progress_.phase.start;
  progress_.ttft = run::median({latest_ttfts_.begin(), latest_ttfts_.end()});
  progress_.spent = budget_.spent(now());
  watcher_.progress(progress_);
  wake_if_idle();
}

void Recorder::read_metrics() {
  if (!has_metrics_ || scraping_ || stopped()) return;
  scraping_ = true;
  client_.scrape([this](std::optional<run::MetricsSample> sample) {
    scraping_ = false;
    scraped_at_ = now();
    if (sample) run_.metrics.push_back(*std::move(sample));
    wake_if_idle();
  });
}

std::optional<Reply> Recorder::ask(const Turn& turn) {
  std::optional<Reply> answer;
  at(now(), [&] { send(turn, now(), [&](const Reply& reply) { answer = reply; }); });
  wait();
  return answer;
}

void Recorder::pause(double ms) {
  at(now() + ms, [] {});
  wait();
}

void Recorder::await_idle_server() {
  const double deadline = now() + kLongestSettleMs;
  do {
    pause(kSettleMs);
    read_metrics();
    wait();
  } while (!stopped() && now() < deadline && !run_.metrics.empty() && shows_work(run_.metrics.back()));
}

}  // namespace miser::measure
