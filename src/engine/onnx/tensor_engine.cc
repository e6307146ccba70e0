#include "engine/onnx/tensor_engine.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"
#include "engine/onnx/batching.h"

namespace miser::onnx {
namespace {

constexpr double kLearningRate = 0.2;
constexpr base::Seconds kNoTargetPatience{10};  // orders requests without a limit among those with one

Error too_busy(std::string_view what, base::Seconds expected, base::Seconds allowed, std::string code) {
  return {ErrorKind::overloaded,
          fmt::format("{} would be about {:.0f} ms, but the limit is {:.0f} ms", what, 1000 * expected.count(),
                      1000 * allowed.count()),
          "", std::move(code), static_cast<int>(std::clamp(std::ceil((expected - allowed).count()), 1.0, 600.0))};
}

Error cannot_run(const Error& cause, const Tensors& inputs) {
  std::vector<std::string> shapes;
  for (const api::Tensor& input : inputs)
    shapes.push_back(fmt::format("\"{}\" {}", input.name, api::shape_text(input.shape)));
  return cause.within(fmt::format("the model cannot run {}", base::join(shapes, ", ")));
}

}  // namespace

// One that is destroyed before its answer sends `unavailable`.
struct TensorEngine::Job {
  Job(api::Inference own, api::InferredSink sink)
      : request(std::move(own)), channel(std::make_shared<api::BasicChannel<Result<api::Inferred>>>(std::move(sink))) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { end(failure(ErrorKind::unavailable, "the model is shutting down")); }

  void end(Result<api::Inferred> result) const {
    channel->send(std::move(result));
    channel->close();
  }

  base::Seconds left(base::TimePoint now) const { return limit - (now - request.received); }
  auto rank() const { return std::pair(request.tier, request.received + std::min(limit, kNoTargetPatience)); }

  api::Inference request;
  std::shared_ptr<api::BasicChannel<Result<api::Inferred>>> channel;
  base::TimePoint queued;
  base::Seconds limit{};  // its deadline or the target
  size_t bytes = 0;
  int64_t rows = 1;
};

TensorEngine::TensorEngine(std::unique_ptr<Session> session, api::Signature signature, RunCost cost, Options options)
    : session_(std::move(session)),
      signature_(std::move(signature)),
      options_(std::move(options)),
      card_{.name = options_.name, .tensors = signature_},
      cost_(cost),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

TensorEngine::~TensorEngine() = default;

api::Load TensorEngine::load() const {
  const std::lock_guard lock(mutex_);
  api::Load load = load_;
  load.waiting = static_cast<int>(jobs_.size());
  return load;
}

api::Ticket TensorEngine::submit(api::Request /*request*/, api::Sink sink) {
  sink(api::Failed{api::wrong_model(card_)});
  return {};
}

api::Ticket TensorEngine::infer(api::Inference inference, api::InferredSink sink) {
  if (inference.received == base::TimePoint()) inference.received = base::Clock::now();
  if (options_.timeout) inference.timeout = std::min(inference.timeout.value_or(*options_.timeout), *options_.timeout);
  const auto job = std::make_shared<Job>(std::move(inference), std::move(sink));
  if (const Status admitted = admit(job); !admitted.ok()) job->end(admitted.error());
  return api::Ticket([channel = job->channel] { channel->close(); });
}

Status TensorEngine::admit(const std::shared_ptr<Job>& job) {
  api::Inference& request = job->request;
  MISER_TRY(fit(signature_, request));
  const base::TimePoint now = job->queued = base::Clock::now();
  const base::Seconds target = request.tier == api::Tier::flex ? base::Seconds::max() : options_.target;
  job->limit = request.deadline ? *request.deadline : target;
  job->bytes = bytes_of(request.inputs);
  job->rows = rows_of(request.inputs).value_or(1);

  std::unique_lock lock(mutex_);
  arrival_gap_ += kLearningRate *
                  (std::min<base::Seconds>(now - std::exchange(last_arrival_, now), base::Seconds(1)) - arrival_gap_);
  const bool is_idle = jobs_.empty() && load_.running == 0;
  if (!is_idle && std::ssize(jobs_) >= options_.max_queue)
    return Error{ErrorKind::overloaded, "the queue is full", "", "queue_full"};
  const auto place = std::ranges::find_if(jobs_, [&](const auto& other) { return other->rank() > job->rank(); });
  base::Seconds wait = load_.running > 0 ? std::max(busy_until_, now) - now : base::Duration();
  const double share = signature_.batches ? 1.0 / options_.max_batch : 1;
  for (auto ahead = jobs_.begin(); ahead != place; ++ahead) wait += cost_((*ahead)->bytes) - (1 - share) * cost_.fixed;
  const base::Seconds done = now - request.received + wait + cost_(job->bytes);
  if (wait > options_.max_queue_delay)
    return too_busy("the wait in the queue", wait, options_.max_queue_delay, "queue_delay");
  if (request.deadline && done > job->limit)
    return too_busy("the reply's time", done, job->limit, "deadline_unreachable");
  // Refusing is of use only where the wait is what makes it late.
  if (done > target && done - wait <= target)
    return too_busy("the server is busy: the reply's time", done, target, "target_unreachable");
  jobs_.insert(place, job);
  lock.unlock();
  wake_.notify_one();
  return {};
}

void TensorEngine::run(const std::stop_token& stop) {
  const Turns& turns = options_.turns;
  while (!stop.stop_requested()) {
    drop_unwanted();
    std::unique_lock lock(mutex_);
    if (jobs_.empty() && turns.rest) turns.rest();
    if (!wake_.wait(lock, stop, [&] { return !jobs_.empty(); })) return;
    const base::TimePoint now = base::Clock::now();
    if (const base::TimePoint end = window_end(gather(now)); end > now) {
      wake_.wait_until(lock, stop, end, [&, count = jobs_.size()] { return jobs_.size() != count; });
      continue;
    }
    const api::Tier tier = jobs_.front()->request.tier;
    const base::Seconds left = jobs_.front()->left(now);
    lock.unlock();
    if (!turns.take || turns.take(tier, left)) step();
  }
}

void TensorEngine::drop_unwanted() {
  Jobs dropped;
  {
    const std::lock_guard lock(mutex_);
    const base::TimePoint now = base::Clock::now();
    for (auto job = jobs_.begin(); job != jobs_.end();) {
      const api::Inference& request = (*job)->request;
      const bool unwanted = (*job)->channel->closed() || (request.timeout && now - request.received > *request.timeout);
      unwanted ? dropped.splice(dropped.end(), jobs_, job++) : void(++job);
    }
  }
  for (const auto& job : dropped)
    job->end(Error{ErrorKind::timeout, "the request's time ran out in the queue", "", "timeout"});
}

// A run grows while it leaves the first request on time, or if that is late anyway, while it takes at most half the
// limit.
TensorEngine::Batch TensorEngine::gather(base::TimePoint now) {
  const Job& first = *jobs_.front();
  const base::Seconds most =
      first.left(now) > cost_(first.bytes) ? std::min(first.left(now), first.limit / 2) : first.limit / 2;
  Batch batch = {{jobs_.begin()}, first.bytes, !signature_.batches || first.rows >= options_.max_batch};
  int64_t rows = first.rows;
  for (auto next = std::next(jobs_.begin()); next != jobs_.end() && !batch.full; ++next) {
    const Job& job = **next;
    if (job.request.tier != first.request.tier) break;
    if (job.request.outputs != first.request.outputs || !can_join(first.request.inputs, job.request.inputs)) continue;
    batch.full = rows + job.rows > options_.max_batch || cost_(batch.bytes + job.bytes) > most;
    if (batch.full) break;
    batch.jobs.push_back(next);
    batch.bytes += job.bytes;
    batch.full = (rows += job.rows) == options_.max_batch;
  }
  return batch;
}

// Company saves a run's fixed cost and no more. It is worth waiting for only if it is likely to come in that time, and
// then for a quarter of what the target can spare.
base::TimePoint TensorEngine::window_end(const Batch& batch) const {
  const Job& first = *jobs_.front();
  if (batch.full || batch.jobs.size() < jobs_.size()) return first.queued;
  const base::Seconds spare = (first.left(first.queued) - cost_(batch.bytes)) / 4;
  const bool pays = first.limit < base::Seconds::max() && arrival_gap_ < std::min(cost_.fixed, spare);
  const base::Seconds window = std::min(spare, options_.window ? *options_.window
                                               : pays          ? cost_.fixed
                                                               : base::Seconds());
  return first.queued + std::chrono::duration_cast<base::Duration>(window);
}

void TensorEngine::step() {
  Jobs taken;
  std::unique_lock lock(mutex_);
  const base::TimePoint start = base::Clock::now();
  const Batch batch = gather(start);
  for (const Jobs::iterator job : batch.jobs) taken.splice(taken.end(), jobs_, job);
  load_.running = static_cast<int>(taken.size());
  busy_until_ = start + std::chrono::duration_cast<base::Duration>(cost_(batch.bytes));
  lock.unlock();

  answer(taken);
  if (options_.turns.release) options_.turns.release();

  const base::Duration time = base::Clock::now() - start;
  lock.lock();
  load_ = {.steps = load_.steps + 1, .busy = load_.busy + time};
  const base::Seconds predicted = cost_(batch.bytes);
  if (predicted == base::Seconds()) cost_.per_byte = base::Seconds(time) / std::max<size_t>(batch.bytes, 1);
  if (predicted == base::Seconds()) return;
  const double correction = std::pow(std::clamp(time / predicted, 0.25, 4.0), kLearningRate);
  cost_ = {cost_.fixed * correction, cost_.per_byte * correction};
}

// If a shared run fails, each request gets its own, so that only the one at fault fails.
void TensorEngine::answer(const Jobs& jobs) {
  std::vector<const Tensors*> inputs;
  std::vector<int64_t> rows;
  for (const auto& job : jobs) {
    inputs.push_back(&job->request.inputs);
    rows.push_back(job->rows);
  }
  const base::TimePoint start = base::Clock::now();
  const api::Inference& first = jobs.front()->request;
  const bool is_alone = jobs.size() == 1;
  Result<Tensors> result =
      is_alone ? session_->run(first.inputs, first.outputs) : session_->run(joined(inputs), first.outputs);
  if (is_alone && !result.ok()) return jobs.front()->end(cannot_run(result.error(), first.inputs));
  std::optional<std::vector<Tensors>> parts;
  if (is_alone)
    parts.emplace().push_back(*std::move(result));
  else if (result.ok())
    parts = parted(*result, rows);
  const base::TimePoint end = base::Clock::now();
  for (size_t i = 0; const auto& job : jobs) {
    if (!parts) {
      answer({job});
      continue;
    }
    job->end(api::Inferred{std::move((*parts)[i++]),
                           {.timeline = {job->request.received, job->queued, start, end, end}},
                           static_cast<int>(jobs.size())});
  }
}

}  // namespace miser::onnx
