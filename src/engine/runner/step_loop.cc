#include "engine/runner/step_loop.h"

#include <algorithm>
#include <utility>

#include "core/base/work_queue.h"
#include "engine/runner/output/reply.h"

namespace miser::runner {
namespace {

constexpr std::chrono::milliseconds kLongestAdmission{1};  // with the lock held, of a request's many choices
constexpr std::chrono::milliseconds kPausedPoll{10};       // for cancellations and timeouts, while all are paused

schedule::DiskCache::Prefix prefix_of(const schedule::Job& job, std::span<const api::TokenId> tokens) {
  return {job.scope, job.disk_scope, {tokens.begin(), tokens.end()}, job.embeddings};
}

}  // namespace

StepLoop::StepLoop(api::Executor& executor, const schedule::StepCost& cost, schedule::DraftModel* draft,
                   schedule::LayerDrafter* layers, const Options& options)
    : StepThread(options.device, options.stall_after),
      executor_(executor),
      max_queue_delay_(options.schedule.max_queue_delay),
      scheduler_(executor.limits(), options.schedule, cost),
      queue_places_(scheduler_.max_running() + options.schedule.max_queue),
      requests_(std::make_shared<schedule::OpenRequests>(queue_places_, options.schedule, options.timeout)),
      idle_prefill_(scheduler_, executor.limits().vocabulary),
      speculator_(draft),
      masker_(executor.limits(), [this](api::SequenceId id, bool paused) { set_paused(id, paused); }) {
  speculator_.use_layers(layers);
  if (options.cache_files && executor.limits().generates()) open_disk_cache(options);
  start();
}

void StepLoop::step(Lock& held) {
  // Draft. A draft model may take milliseconds, so this runs without the lock.
  take_arrivals();
  const bool is_shared = scheduler_.has_several_owners();
  masker_.start_clock(is_shared);
  if (const auto sequences = scheduler_.sequences_to_draft(); !sequences.empty()) {
    held.unlock();
    speculator_.propose(sequences, scheduler_.latency());
    masker_.fit_drafts(sequences);
    held.lock();
    take_arrivals();
  }

  // Schedule.
  masker_.set_hurried(false);
  const api::StepPlan& plan = scheduler_.plan(base::Clock::now(), &device().interrupted());
  if (plan.sequences.empty()) {
    retry_at_ = base::Clock::now() + kPausedPoll;
    return device().release(false);
  }

  // Run.
  const base::TimePoint end = execute(held, scheduler_.standing(), [&] {
    result_.interrupted = false;
    executor_.run(masker_.with_masks(plan), result_);
    return !result_.interrupted;
  });

  // Commit.
  for (const auto& [id, most] : masker_.draft_limits()) scheduler_.limit_drafts(id, most);
  const std::span<const schedule::SequenceOutput> outputs = scheduler_.commit(result_, end);
  held.unlock();

  // Deliver. Writing out many vectors takes long, and other models need not wait for that.
  const bool generates = executor_.limits().generates();
  if (!generates) device().release(!result_.interrupted);
  for (const schedule::SequenceOutput& output : outputs) {
    const auto found = destinations_.find(output.id);
    if (found == destinations_.end()) continue;  // the engine's own job, or a stop string came earlier in this step
    if (generates) {
      deliver_token(output, found->second, end);
    } else {
      found->second.pooled->add(output, end);
      if (output.ending != schedule::Ending::none) destinations_.erase(found);
    }
  }
  masker_.start_clock(is_shared);
  masker_.prepare_next_masks();
  if (generates) device().release(!result_.interrupted);
  held.lock();
}

void StepLoop::deliver_token(const schedule::SequenceOutput& output, const Destination& to, base::TimePoint now) {
  const std::shared_ptr<Reply> reply(to.responder, to.reply);  // `to` may be forgotten below
  Result<api::Delta> delta = Error{ErrorKind::internal};
  if (output.ending == schedule::Ending::failed) {
    delta = failure(ErrorKind::internal, "the model's logits for this request were not finite");
  } else if (output.is_prompt_score) {
    return reply->add_prompt_score(to.choice, *output.sampled);
  } else {
    reply->count_drafts(output, speculator_.drafted_from_prediction(output.id));
    speculator_.observe(output.id, output.sampled->chosen.token);
    delta = reply->add_token(to.choice, output, now);
  }
  if (delta.ok() && !delta->finish) {
    masker_.note_token(output.id);
  } else {
    forget(output.id);
    const Lock held = lock();
    scheduler_.cancel(output.id);  // it knows nothing of stop strings or grammars
  }
  if (!delta.ok()) return reply->fail(delta.error());
  if (delta->finish && reply->next_turn()) idle_prefill_.offer(reply->next_turn());
  reply->send_delta(*std::move(delta));
}

void StepLoop::forget(api::SequenceId id) {
  speculator_.end(id);
  masker_.remove(id);
  destinations_.erase(id);
}

base::TimePoint StepLoop::next_step_at(base::TimePoint /*now*/) {
  return scheduler_.idle() ? idle_prefill_.due_at() : retry_at_;
}

void StepLoop::set_paused(api::SequenceId id, bool paused) {
  const Lock held = lock();
  scheduler_.set_paused(id, paused);
  retry_at_ = {};
  wake();
}

// Prefill that is saved or done early

void StepLoop::open_disk_cache(const Options& options) {
  disk_.emplace(
      scheduler_.pool(), *executor_.limits().page_memory, [this] { return lock(); },
      schedule::DiskCache::Options{options.cache_files, options.numerics + ", build " + options.program});
  scheduler_.on_stop([this](const schedule::Sequence& sequence) {
    const schedule::Job& job = sequence.job();
    if (!job.disk_scope.empty()) disk_->save(prefix_of(job, sequence.first(sequence.num_computed())));
  });
}

void StepLoop::load_from_disk(const schedule::Job& job) {
  disk_->load(prefix_of(job, std::span(job.prompt).first(job.prompt.size() - 1)), [this](int from, int to) {
    const Lock held = lock();
    return scheduler_.latency().prefill_time(from, to);
  });
}

void StepLoop::tend_idle_prefill(Lock& held) {
  const auto has_requests = [this] { return requests_->sequences() > 0 || !destinations_.empty(); };
  for (idle_prefill_.update(has_requests(), base::Clock::now()); idle_prefill_.due_at() <= base::Clock::now();
       idle_prefill_.update(has_requests(), base::Clock::now())) {
    const std::shared_ptr<const NextTurn> turn = idle_prefill_.take();
    held.unlock();
    std::optional<NextTurn::Opening> opening = turn->opening();
    held.lock();
    if (opening) idle_prefill_.start(api::SequenceId{next_id_++}, *std::move(opening), turn, base::Clock::now());
  }
}

// Admission, on the threads that prepare requests

Status StepLoop::add(const std::shared_ptr<Reply>& reply, PreparedRequest request) {
  const Destination destination = {.responder = reply, .reply = reply.get()};
  return admit(request.jobs, {.destination = destination, .draft_sources = std::move(request.speculation)},
               [&] { reply->accept(); });
}

Status StepLoop::add(const std::shared_ptr<PooledReply>& reply, schedule::Job job) {
  const Destination destination = {.responder = reply, .pooled = reply.get()};
  return admit({&job, 1}, {.destination = destination}, [&] { reply->accept(); });
}

// Only the first job can be refused. The others are its further choices.
Status StepLoop::admit(std::span<schedule::Job> jobs, Arrival arrival, const std::function<void()>& accept) {
  const schedule::Contention contention = device().contention(jobs[0].tier);
  const int tenant_open = requests_->places_of(jobs[0].tenant);
  Lock held = lock();
  base::TimePoint locked_at = base::Clock::now();
  for (schedule::Job& job : jobs) {
    const api::SequenceId id = arrival.id = api::SequenceId{next_id_++};
    const base::TimePoint now = base::Clock::now();
    job.tenant_open = tenant_open;
    if (const auto refusal = scheduler_.add(id, std::move(job), now, contention)) {
      MISER_CHECK(arrival.destination.choice == 0);
      const bool is_late = refusal->reason == schedule::Refusal::Reason::deadline;
      if (is_late && contention.backlog == base::Seconds() && scheduler_.probe(id, now)) wake();
      return explain(*refusal);
    }
    if (arrival.destination.choice == 0) {
      accept();
      if (scheduler_.should_interrupt_for(id, now)) device().interrupt();
      if (scheduler_.outranks_running(id)) masker_.set_hurried(true);
    }
    arrivals_.push_back(arrival);
    ++arrival.destination.choice;
    retry_at_ = {};
    if (now - locked_at < kLongestAdmission) continue;
    held.unlock();
    wake();
    base::checkpoint();
    std::this_thread::yield();
    held.lock();
    locked_at = base::Clock::now();
  }
  held.unlock();
  wake();
  return {};
}

void StepLoop::take_arrivals() {
  for (auto& [id, to, draft_sources] : arrivals_) {
    // The last sweep may have come before this one arrived.
    if (to.responder->abandoned()) requests_->ask_for_sweep();
    if (std::min(to.responder->timeout(), max_queue_delay_) != schedule::kNoLimit) any_time_limit_ = true;
    if (to.reply != nullptr) masker_.add(id, {to.responder, to.reply}, to.choice, draft_sources.has_value());
    if (draft_sources) speculator_.add(id, *std::move(draft_sources));
    destinations_.emplace(id, std::move(to));
  }
  arrivals_.clear();
}

// Cancellation and time limits

void StepLoop::drop_unwanted(Lock& held) {
  tend_idle_prefill(held);
  take_arrivals();
  if (!requests_->take_sweep() && !any_time_limit_) return;
  const base::TimePoint now = base::Clock::now();
  std::vector<std::pair<api::SequenceId, std::optional<Error>>> dropped;
  for (const auto& [id, destination] : destinations_) {
    std::optional<Error> error = overdue(id, destination, now);
    if (error || destination.responder->abandoned()) dropped.emplace_back(id, std::move(error));
  }
  if (dropped.size() == destinations_.size()) any_time_limit_ = false;
  if (dropped.empty()) return;
  for (const auto& [id, error] : dropped) scheduler_.cancel(id);
  held.unlock();
  for (auto& [id, error] : dropped) {
    if (error) destinations_.at(id).responder->fail(*std::move(error));
    forget(id);
  }
  held.lock();
}

std::optional<Error> StepLoop::overdue(api::SequenceId id, const Destination& destination, base::TimePoint now) const {
  const schedule::Responder& responder = *destination.responder;
  if (responder.timed_out(now)) return timed_out(responder.timeout());
  // With nothing running, no request is waiting for another.
  const bool queued = destination.choice == 0 && !scheduler_.started(id) && scheduler_.running() > 0;
  const base::Seconds age = now - responder.received();
  if (!queued || age <= max_queue_delay_) return std::nullopt;
  return explain({schedule::Refusal::Reason::queue_delay, age, max_queue_delay_});
}

api::Load StepLoop::gauges() const {
  const schedule::PagePool& pool = scheduler_.pool();
  const int running = idle_prefill_.is_running() ? 0 : scheduler_.running();
  const schedule::DiskCache::Counts disk = disk_ ? disk_->counts() : schedule::DiskCache::Counts();
  return {.running = running,
          .waiting = std::max(0, requests_->sequences() - running),
          .kv_pages_used = pool.used_pages(),
          .kv_pages = pool.total_pages(),
          .kv_pages_cached = pool.cached_pages(),
          .preemptions = scheduler_.preemptions(),
          .disk_pages_read = disk.read,
          .disk_pages_written = disk.written,
          .disk_faults = disk.faults};
}

}  // namespace miser::runner
