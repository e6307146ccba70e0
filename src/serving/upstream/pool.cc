#include "serving/upstream/pool.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/base/words.h"

namespace miser::upstream {
namespace {

bool is_within(const Worker& worker, std::span<const std::string> regions) {
  return regions.empty() || std::ranges::count(regions, worker.spec.region) > 0;
}

}  // namespace

void Pool::set_members(std::vector<Member> members) {
  const std::lock_guard lock(mutex_);
  members_.swap(members);
}

Pool::Choice Pool::weigh(const Member& member, const PromptPrint& prompt, base::TimePoint now) const {
  const Worker& worker = *member.worker;
  const int64_t own = prompt.bytes - worker.prefixes.known_bytes(prompt);
  const Work work = {own + worker.unread_bytes, worker.open};
  return {member, own, work, worker.round_trip.load() + worker.slowness.at(now) * model_.predict(work)};
}

Result<std::optional<Pool::Choice>> Pool::choose(const Demand& demand, Balance balance, base::TimePoint now) const {
  std::optional<Choice> best;
  std::tuple<bool, bool, bool, bool, double, base::TimePoint> best_rank;
  for (const Member& member : members_) {
    const Worker& worker = *member.worker;
    if (!is_within(worker, demand.regions) || !worker.breaker.allows(now)) continue;
    Choice choice = weigh(member, demand.prompt, now);
    const double cost = balance == Balance::predicted    ? choice.predicted.count()
                        : balance == Balance::least_open ? worker.open.load()
                                                         : 0;
    const std::tuple rank(!worker.healthy, std::ranges::count(demand.tried, member.worker) > 0,
                          worker.open >= worker.spec.limit, now < worker.busy_until, cost, worker.last_sent);
    if (best && rank >= best_rank) continue;
    best = std::move(choice);
    best_rank = rank;
  }
  if (!best) return no_candidate(demand, now);
  if (best->member.worker->open >= best->member.worker->spec.limit) best.reset();
  return best;
}

Error Pool::no_candidate(const Demand& demand, base::TimePoint now) const {
  std::optional<base::TimePoint> soonest;
  for (const Member& member : members_) {
    const base::TimePoint until = member.worker->breaker.until();
    if (is_within(*member.worker, demand.regions)) soonest = std::min(soonest.value_or(until), until);
  }
  if (soonest) {
    return {ErrorKind::unavailable, fmt::format("every upstream of {} keeps failing", name_), "", "circuit_open",
            static_cast<int>(std::ceil(base::to_seconds(*soonest - now)))};
  }
  if (members_.empty())
    return {ErrorKind::unavailable, fmt::format("{} has no upstream at present", name_), "", "no_upstream"};
  return {ErrorKind::forbidden,
          fmt::format("{} has no upstream in this key's regions: {}", name_,
                      base::join({demand.regions.begin(), demand.regions.end()}, ", ")),
          "model", "region_not_allowed"};
}

void Pool::learn(const Choice& choice, base::Duration first_token, base::TimePoint now) {
  constexpr base::Seconds kShortest(1e-5);
  Worker& worker = *choice.member.worker;
  const base::Seconds time = std::max<base::Seconds>(first_token - worker.round_trip.load(), kShortest);
  if (model_.trained()) worker.slowness.learn(time / model_.predict(choice.work), now);
  model_.learn(choice.work, time);
  lateness_.add(first_token);
}

api::Load Pool::load() const {
  api::Load load = {.running = running, .waiting = waiting, .retries = retries, .hedges = hedges};
  const std::lock_guard lock(mutex_);
  for (const Member& member : members_) load.workers.push_back(member.worker->load());
  return load;
}

}  // namespace miser::upstream
