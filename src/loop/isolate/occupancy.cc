#include "loop/isolate/occupancy.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/run/timing.h"

namespace miser::isolate {
namespace {

constexpr double kBurstGapMs = 0.25;

constexpr double kStallFactor = 1.5;
constexpr size_t kEnoughCalmGaps = 8;
constexpr size_t kMostTimedReplies = 10'000;  // of the loads; a longer run's steps are timed on an even sample

}  // namespace

MomentIndex::MomentIndex(std::vector<double> moments) : moments_(std::move(moments)), starts_(moments_.size() + 1) {
  if (moments_.empty()) return;
  std::ranges::sort(moments_);
  stretches_per_ms_ = static_cast<double>(moments_.size()) / std::max(moments_.back() - moments_.front(), 1.0);
  for (const double moment : moments_) ++starts_[stretch_of(moment) + 1];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
}

size_t MomentIndex::stretch_of(double moment) const {
  const double place = (moment - moments_.front()) * stretches_per_ms_;
  return place > 0 ? static_cast<size_t>(std::min(place, static_cast<double>(moments_.size() - 1))) : 0;
}

int MomentIndex::until(double moment) const {
  if (moments_.empty()) return 0;
  const size_t stretch = stretch_of(moment);
  const auto begin = moments_.begin();
  return static_cast<int>(std::upper_bound(begin + starts_[stretch], begin + starts_[stretch + 1], moment) - begin);
}

int MomentIndex::before(double moment) const { return until(std::nextafter(moment, -HUGE_VAL)); }

Occupancy::Occupancy(const run::Run& run) : later_firsts_(run.requests.size(), HUGE_VAL) {
  std::vector<double> sends;
  std::vector<double> firsts;
  std::vector<double> ends;
  for (const run::Record& record : run.requests) {
    sends.push_back(record.sent);
    firsts.push_back(first_of(record));
    ends.push_back(record.ended);
  }
  for (size_t i = run.requests.size(); i-- > 1;)
    later_firsts_[i - 1] = run.requests[i].chunks.empty() ? later_firsts_[i] : std::min(later_firsts_[i], firsts[i]);
  sends_ = MomentIndex(std::move(sends));
  firsts_ = MomentIndex(std::move(firsts));
  ends_ = MomentIndex(std::move(ends));
  // Streams are counted at the middle of each one, since its end may reach the client after the next stream's first
  // token.
  for (const run::Record& record : run.requests) {
    most_streams_ = std::max(most_streams_, streams_at((first_of(record) + record.ended) / 2));
  }
}

int Occupancy::open_at(double moment) const { return sends_.until(moment) - ends_.until(moment); }

int Occupancy::streams_at(double moment) const { return firsts_.until(moment) - ends_.until(moment); }

int Occupancy::waiting_within(double from, double to) const { return sends_.until(to) - firsts_.until(from); }

int Occupancy::open_before(int index, double moment) const { return std::max(index - ends_.until(moment), 0); }

int Occupancy::waiting_before(int index, double moment) const { return std::max(index - firsts_.until(moment), 0); }

double Occupancy::idle_before(const run::Record& record) const {
  if (sends_.before(record.sent) > ends_.until(record.sent)) return 0;
  return record.sent - last_end(record.sent).value_or(-std::numeric_limits<double>::infinity());
}

bool Occupancy::unobstructed(const run::Record& record) const {
  const int firsts = firsts_.until(first_of(record) + kSameStepMs) - firsts_.until(record.sent);
  return firsts <= 1 && streams_at(record.sent) < std::max(most_streams_, 1);
}

std::optional<double> Occupancy::last_end(double moment) const {
  const int ended = ends_.until(moment);
  return ended > 0 ? std::optional(ends_[ended - 1]) : std::nullopt;
}

int Occupancy::ends_before(double moment, double ms) const { return ends_.before(moment) - ends_.before(moment - ms); }

size_t burst_at(const run::Record& record, size_t chunk) {
  const std::vector<run::Chunk>& chunks = record.chunks;
  // A long reply that was sent at once may still take several reads.
  if (chunks.back().at - chunks.front().at < kBurstGapMs * static_cast<double>(chunks.size() - 1))
    return chunks.size() - chunk;
  size_t end = chunk + 1;
  while (end < chunks.size() && chunks[end].at - chunks[end - 1].at < kBurstGapMs) ++end;
  return end - chunk;
}

StepTimes::StepTimes(const run::Run& run, const Occupancy& occupancy) : run_(run), occupancy_(occupancy) {
  struct Gaps {
    std::vector<double> all;
    std::vector<double> calm;  // while no prefill can have been running
  };
  std::map<int, Gaps> by_streams;
  double chunks = 0;
  double bursts = 0;
  double replies = 0;
  const size_t stride = run.requests.size() / kMostTimedReplies + 1;
  size_t loaded = 0;
  for (const run::Record& record : run.requests) {
    if (record.chunks.size() < 2) continue;
    if (run.phases[static_cast<size_t>(record.phase)].kind == run::Phase::Kind::load && loaded++ % stride != 0)
      continue;
    chunks += static_cast<double>(record.chunks.size());
    ++replies;
    for (size_t i = 0, burst = 0; i < record.chunks.size(); i += burst, ++bursts) {
      burst = burst_at(record, i);
      if (i == 0) continue;
      const double from = record.chunks[i - 1].at;
      const double to = record.chunks[i].at;
      const double each = (to - from) / static_cast<double>(burst);
      Gaps& gaps = by_streams[occupancy.streams_at((from + to) / 2)];
      gaps.all.push_back(each);
      if (occupancy.waiting_within(from, to) == 0) gaps.calm.push_back(each);
    }
  }
  if (bursts > 0 && chunks >= kLeastBuffer * bursts) buffer_ = chunks / bursts;
  if (buffer_ && bursts < 1.5 * replies) return;  // most replies came whole, so their gaps are not steps
  // A batch size that was seldom seen may have had only stalled steps. Its step time is capped at linear growth from
  // the next smaller batch.
  for (const auto& [streams, gaps] : by_streams) {
    const bool calm = gaps.calm.size() >= kEnoughCalmGaps;
    double ms = *(calm ? run::median(gaps.calm) : run::percentile(gaps.all, 25));
    if (!steps_.empty() && !calm) {
      const auto& [fewer, their_ms] = *steps_.rbegin();
      ms = std::min(ms, their_ms * streams / std::max(fewer, 1));
    }
    steps_[streams] = ms;
  }
}

run::Ms StepTimes::step(int streams) const {
  if (steps_.empty()) return std::nullopt;
  const auto found = steps_.lower_bound(streams);
  return (found == steps_.end() ? std::prev(found) : found)->second;
}

std::vector<Breakdown> StepTimes::gaps(const run::Record& record) const {
  const std::vector<double> lengths = run::gaps(record);
  const double own_step = run::median(lengths).value_or(0);
  std::vector<Breakdown> gaps(lengths.size());
  for (size_t i = 0; i < gaps.size(); ++i) {
    const double from = record.chunks[i].at;
    const double ms = lengths[i];
    const Activity work = !record.first_answer || from < *record.first_answer ? Activity::reasoning : Activity::decode;
    gaps[i][work] = ms;
    if (ms < kBurstGapMs) continue;

    const auto burst = static_cast<double>(burst_at(record, i + 1));
    double usual = step(occupancy_.streams_at(from + ms / 2)).value_or(ms);
    if (occupancy_.waiting_within(from, from + ms) == 0) usual = std::max(usual, own_step);
    // The chunks after the first of a burst were decoded during the gap, and held by a buffer.
    const double held =
        buffer_ || burst >= kLeastBuffer ? std::min(ms * (1 - 1 / burst), (burst - 1) * usual * kStallFactor) : 0;
    const double rest = ms - held;
    const double ordinary = usual * (held > 0 ? 1 : burst);
    gaps[i][!buffer_ && ms <= run_.client_stall.value_or(0) * kStallFactor ? Activity::lag : Activity::buffering] =
        held;
    gaps[i][Activity::stall] = rest > kStallFactor * ordinary ? rest - ordinary : 0;
    gaps[i][work] = rest - gaps[i][Activity::stall];
  }
  return gaps;
}

}  // namespace miser::isolate
