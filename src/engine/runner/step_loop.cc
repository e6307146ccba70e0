#include "engine/runner/step_loop.h"

#include <algorithm>
#include <utility>

namespace miser::runner {
namespace {

// A large model on a slow machine may need longer for an honest step than any fixed limit allows.
constexpr int kStallFactor = 10;

}  // namespace

StepLoop::StepLoop(api::Executor& executor, const Options& options, Tally& tally)
    : executor_(executor),
      tally_(tally),
      stall_after_(options.stall_after),
      scheduler_(executor.limits(), options.schedule),
      total_pages_(scheduler_.pool().total_pages()),
      thread_([this] { run(); }) {}

StepLoop::~StepLoop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

api::Load StepLoop::load() const {
  const int running = running_;
  return {.running = running,
          .waiting = std::max(0, tally_.open_sequences - running),
          .kv_pages_used = used_pages_,
          .kv_pages = total_pages_,
          .stalled = base::Clock::now() > stalled_at_.load()};
}

void StepLoop::add(std::shared_ptr<Reply> reply, std::vector<schedule::Job> jobs) {
  {
    const std::lock_guard lock(mutex_);
    arrivals_.push_back({std::move(reply), std::move(jobs)});
  }
  wake_.notify_one();
}

void StepLoop::run() {
  while (take_arrivals()) {
    if (tally_.any_abandoned.exchange(false)) drop_abandoned();
    if (!scheduler_.idle()) step();
  }
}

// Sleeps while there is no work. False once stopping.
bool StepLoop::take_arrivals() {
  std::vector<Arrival> arrivals;
  {
    std::unique_lock lock(mutex_);
    if (scheduler_.idle()) {
      stalled_at_ = base::TimePoint::max();
      wake_.wait(lock, [this] { return stopping_ || !arrivals_.empty(); });
    }
    if (stopping_) return false;
    arrivals.swap(arrivals_);
  }
  for (Arrival& arrival : arrivals) {
    // The look for abandoned replies may have come before this one arrived.
    if (arrival.reply->abandoned()) continue;
    for (int index = 0; index < std::ssize(arrival.jobs); ++index) {
      const api::SequenceId id{next_id_++};
      const bool fits = scheduler_.add(id, std::move(arrival.jobs[index]));
      MISER_CHECK(fits);
      choices_.emplace(id, Choice{arrival.reply, index});
    }
  }
  return true;
}

void StepLoop::drop_abandoned() {
  for (auto choice = choices_.begin(); choice != choices_.end();) {
    if (choice->second.reply->abandoned()) {
      scheduler_.cancel(choice->first);
      choice = choices_.erase(choice);
    } else {
      ++choice;
    }
  }
  publish_load();
}

void StepLoop::step() {
  const base::TimePoint start = base::Clock::now();
  stalled_at_ = start + std::max(stall_after_, kStallFactor * slowest_step_);
  const api::StepPlan& plan = scheduler_.plan(start);
  publish_load();

  executor_.run(plan, result_);

  const base::TimePoint end = base::Clock::now();
  slowest_step_ = std::max(slowest_step_, end - start);
  for (const schedule::Progress& progress : scheduler_.commit(result_)) deliver(progress, end);
}

void StepLoop::deliver(const schedule::Progress& progress, base::TimePoint now) {
  const Choice& choice = choices_.at(progress.id);
  if (progress.ending == schedule::Ending::failed) {
    choice.reply->fail(failure(ErrorKind::internal, "the model's logits for this request were not finite"));
    tally_.any_abandoned = true;
    return;
  }
  api::Delta delta = choice.reply->read(choice.index, progress, now);
  const bool over = delta.finish.has_value();
  if (over) {
    scheduler_.cancel(progress.id);  // it knows nothing of stop strings
    publish_load();
  }
  choice.reply->send(std::move(delta));
  if (over) choices_.erase(progress.id);
}

void StepLoop::publish_load() {
  running_ = scheduler_.running();
  used_pages_ = scheduler_.pool().used_pages();
}

}  // namespace miser::runner
