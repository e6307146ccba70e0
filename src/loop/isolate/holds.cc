#include "loop/isolate/holds.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/run/statistics.h"
#include "loop/isolate/service_time.h"

namespace miser::isolate {
namespace {

constexpr int kFewestHeld = 3;
constexpr double kLeastHoldMs = 50;
constexpr double kLoadedWork = 3;  // how many times longer a prompt may take beside running streams

class HoldFinder {
 public:
  HoldFinder(std::span<const FirstWait> waits, const Occupancy& occupancy, double step)
      : waits_(waits), occupancy_(occupancy), step_(step) {
    for (const FirstWait& wait : waits) firsts_.push_back(first_of(*wait.record));
    by_first_ = order_by([&](size_t i) { return firsts_[i]; });
    for (const size_t i : by_first_) readings_.push_back(readings_.back() + waits[i].reading);
  }

  // The waits fall into two groups, and the long ones are those of the requests that found no idle instance.
  std::optional<Holds> new_instances() const {
    std::vector<double> sorted;
    for (const FirstWait& wait : waits_) sorted.push_back(wait.ms);
    std::ranges::sort(sorted);
    const std::span<const double> slow = std::span(sorted).subspan(split_in_two(sorted, kFewestHeld));
    if (slow.size() == sorted.size()) return std::nullopt;
    Holds holds{.kind = Holds::Kind::new_instance,
                .ms = run::percentile_of_sorted(slow, 50),
                .count = static_cast<int>(slow.size())};
    const auto between =
        std::ranges::count_if(sorted, [&](double ms) { return ms > 0.4 * holds.ms && ms < 0.6 * holds.ms; });
    if (holds.ms < kLeastHoldMs || 10 * between > holds.count) return std::nullopt;

    int beside_others = 0;
    for (const FirstWait& wait : waits_) {
      holds.held.push_back(wait.ms >= slow.front());
      beside_others += holds.held.back() && waited_at_an_open_endpoint(wait) ? 1 : 0;
    }
    return beside_others >= kFewestHeld && found_no_instance(holds) ? std::optional(std::move(holds)) : std::nullopt;
  }

  // Most of the time that requests waited beside others ended in releases that nothing of the run explains.
  std::optional<Holds> freezes() const {
    std::vector<size_t> slow;
    double all = 0;
    for (size_t i = 0; i < waits_.size(); ++i) {
      if (surplus(i) <= std::max(0.5 * work(i), kLeastHoldMs)) continue;
      all += occupancy_.idle_before(*waits_[i].record) > 0 ? 0 : surplus(i);
      if (!was_passed(waits_[i])) slow.push_back(i);
    }
    std::ranges::sort(slow, {}, [&](size_t i) { return release(i); });

    Holds holds{.kind = Holds::Kind::freeze, .held = std::vector<bool>(waits_.size())};
    int joined = 0;
    double frozen = 0;
    for (auto begin = slow.begin(), end = begin; begin != slow.end(); begin = end) {
      double longest = 0;
      do {
        longest = std::max(longest, surplus(*end));
      } while (++end != slow.end() &&
               release(*end) - release(*begin) <= 0.5 * work(*end) + 0.03 * std::max(longest, surplus(*end)) + step_);
      if (!is_freeze({begin, end}, longest)) continue;
      for (const size_t i : std::span(begin, end)) {
        holds.held[i] = true;
        frozen += surplus(i);
      }
      frozen -= longest;
      joined += static_cast<int>(end - begin) - 1;
      holds.ms = std::max(holds.ms, longest);
      ++holds.count;
    }
    return joined >= kFewestHeld && frozen >= 0.5 * all ? std::optional(std::move(holds)) : std::nullopt;
  }

  // While requests wait, first tokens come at even intervals, which neither the replies' ends, the prompts nor the
  // sends explain.
  std::optional<Holds> pace() const {
    constexpr size_t kFewestGaps = 10;
    constexpr double kEven = 0.15;
    const auto gap = [&](size_t rank) { return firsts_[by_first_[rank]] - firsts_[by_first_[rank - 1]]; };
    const auto sent = [&](size_t rank) { return waits_[by_first_[rank]].record->sent; };
    std::vector<size_t> ranks;  // of those that already waited when the one before had its first token
    std::vector<double> gaps;
    for (size_t rank = 1; rank < by_first_.size(); ++rank) {
      if (sent(rank) >= firsts_[by_first_[rank - 1]]) continue;
      ranks.push_back(rank);
      gaps.push_back(gap(rank));
    }
    const double usual = run::median(gaps).value_or(0);
    std::erase_if(ranks, [&](size_t rank) { return std::abs(gap(rank) - usual) > kEven * usual; });
    if (ranks.size() < kFewestGaps || 10 * ranks.size() < 7 * gaps.size()) return std::nullopt;

    const std::vector<double> least = least_times();
    Holds holds{.kind = Holds::Kind::pace, .held = std::vector<bool>(waits_.size())};
    int unexplained = 0;
    for (const size_t rank : ranks) {
      const size_t i = by_first_[rank];
      const double crowding = occupancy_.streams_at(firsts_[i] - kSameStepMs) > 0 ? kLoadedWork : 1.5;
      const double own = crowding * (least[i] + waits_[i].known) + 2 * step_ + kSameStepMs;
      const bool as_sent = !waits_[i].closed && std::abs(sent(rank) - sent(rank - 1) - usual) < 0.03 * usual;
      unexplained += usual > own && !as_sent && occupancy_.ends_before(firsts_[i], own) == 0 ? 1 : 0;
      holds.ms += gap(rank) / static_cast<double>(ranks.size());
      ++holds.count;
    }
    // Behind slots nearly every first token follows an end; behind a clock some do by chance.
    if (10 * unexplained < 3 * holds.count) return std::nullopt;
    for (size_t rank = 1; rank < by_first_.size(); ++rank) {
      const size_t i = by_first_[rank];
      holds.held[i] = gap(rank) < 1.5 * usual && waits_[i].ms > 1.5 * least[i];
    }
    return holds;
  }

 private:
  template <class Key>
  std::vector<size_t> order_by(Key key) const {
    std::vector<size_t> order(waits_.size());
    std::iota(order.begin(), order.end(), size_t{0});
    std::ranges::stable_sort(order, {}, key);
    return order;
  }

  double surplus(size_t i) const { return waits_[i].ms - waits_[i].usual; }
  double work(size_t i) const { return waits_[i].usual + waits_[i].known; }
  double release(size_t i) const { return firsts_[i] - work(i); }
  static bool was_passed(const FirstWait& wait) { return wait.passed > std::max(0.25 * wait.ms, 2 * wait.reading); }

  size_t firsts_until(double moment) const {
    const auto after = std::ranges::upper_bound(by_first_, moment, {}, [&](size_t i) { return firsts_[i]; });
    return static_cast<size_t>(after - by_first_.begin());
  }

  // How long the prompts whose first tokens came between these moments may have taken.
  double reading_between(double from, double to) const {
    return kLoadedWork * (readings_[firsts_until(to)] - readings_[firsts_until(from)]);
  }

  // Whether others were served meanwhile, and it waited for neither their slots nor their prompts.
  bool waited_at_an_open_endpoint(const FirstWait& wait) const {
    if (was_passed(wait)) return true;
    const double first = first_of(*wait.record);
    return occupancy_.streams_at(first - wait.ms / 2) > 0 && occupancy_.ends_before(first, wait.ms / 2) == 0 &&
           reading_between(wait.record->sent, first + kSameStepMs) < wait.ms;
  }

  // If each request has an instance to itself and takes the one that was freed last: how long that one had been idle.
  std::vector<double> idle_times_of_instances() const {
    const std::vector<size_t> by_end = order_by([&](size_t i) { return waits_[i].record->ended; });
    auto next = by_end.begin();
    std::vector<double> freed;
    std::vector<double> idle;
    for (const FirstWait& wait : waits_) {
      for (; next != by_end.end() && waits_[*next].record->ended <= wait.record->sent; ++next)
        freed.push_back(waits_[*next].record->ended);
      idle.push_back(freed.empty() ? HUGE_VAL : wait.record->sent - freed.back());
      if (!freed.empty()) freed.pop_back();
    }
    return idle;
  }

  // Whether some lifetime of an idle instance, which may be endless, tells the held requests from the others.
  bool found_no_instance(const Holds& holds) const {
    const std::vector<double> idle = idle_times_of_instances();
    // Until a request has had to wait beside others, there may be instances from before the run.
    size_t ready = 0;
    while (ready < idle.size() && !(holds.held[ready] && occupancy_.idle_before(*waits_[ready].record) <= 0)) ++ready;
    std::vector<size_t> order = order_by([&](size_t i) { return -idle[i]; });
    std::erase_if(order, [&](size_t i) { return i < ready && !holds.held[i] && std::isinf(idle[i]); });
    int held = 0;
    for (size_t rank = 0; rank + 1 < order.size() && idle[order[rank]] >= kWarmIdleMs; ++rank) {
      held += holds.held[order[rank]] ? 1 : 0;
      if (idle[order[rank + 1]] == idle[order[rank]]) continue;
      const auto without = static_cast<double>(rank + 1);
      const double with = static_cast<double>(order.size()) - without;
      if (held >= 0.85 * holds.count && held >= 0.8 * without && holds.count - held + 1 <= 0.2 * with) return true;
    }
    return false;
  }

  // Of waits that ended together: no other request was let in before, too few replies ended to free their slots, and
  // the prompts took less time.
  bool is_freeze(std::span<const size_t> group, double longest) const {
    double earliest = HUGE_VAL;
    double latest = -HUGE_VAL;
    double most_work = 0;
    for (const size_t i : group) {
      earliest = std::min(earliest, firsts_[i]);
      latest = std::max(latest, firsts_[i]);
      most_work = std::max(most_work, work(i));
    }
    const double released = release(group.front());
    return longest > kLoadedWork * step_ && firsts_until(released - step_) <= firsts_until(released - longest / 2) &&
           2 * occupancy_.ends_before(earliest, kLoadedWork * most_work + 2 * step_) < std::ssize(group) &&
           reading_between(released - longest, latest + most_work) < longest;
  }

  // What each request takes at most when nothing holds it, by the fastest of the others. The fit cannot say, since a
  // limiter also holds the probes.
  std::vector<double> least_times() const {
    const std::vector<size_t> by_prompt = order_by([&](size_t i) { return waits_[i].prompt; });
    std::vector<double> least(waits_.size());
    double per_token = HUGE_VAL;
    for (const size_t i : by_prompt) {
      const double tokens = std::max(waits_[i].prompt, 1.0);
      per_token = std::min(per_token, waits_[i].ms / tokens);
      least[i] = per_token * tokens;
    }
    double of_longer = HUGE_VAL;
    for (auto i = by_prompt.rbegin(); i != by_prompt.rend(); ++i) {
      of_longer = std::min(of_longer, waits_[*i].ms);
      least[*i] = waits_[*i].whole ? waits_[*i].usual : std::min(least[*i], of_longer);
    }
    return least;
  }

  const std::span<const FirstWait> waits_;
  const Occupancy& occupancy_;
  const double step_;
  std::vector<double> firsts_;  // by wait
  std::vector<size_t> by_first_;
  std::vector<double> readings_ = {0};  // prefix sums, in that order
};

}  // namespace

Holds find_holds(std::span<const FirstWait> waits, const Occupancy& occupancy, double step) {
  const HoldFinder finder(waits, occupancy, step);
  for (const auto find : {&HoldFinder::new_instances, &HoldFinder::freezes, &HoldFinder::pace}) {
    if (std::optional<Holds> holds = (finder.*find)()) return *std::move(holds);
  }
  return {};
}

}  // namespace miser::isolate
