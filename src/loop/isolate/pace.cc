#include "loop/isolate/pace.h"

#include <algorithm>

#include "core/run/timing.h"

namespace miser::isolate {
namespace {

constexpr double kLumpGapMs = 0.25;

constexpr double kStallFactor = 1.5;
constexpr size_t kEnoughCalmGaps = 8;

}  // namespace

size_t lump_at(const run::Record& record, size_t chunk) {
  const std::vector<run::Chunk>& chunks = record.chunks;
  // A long reply that was sent at once may still take several reads.
  if (chunks.back().at - chunks.front().at < kLumpGapMs * static_cast<double>(chunks.size() - 1))
    return chunks.size() - chunk;
  size_t end = chunk + 1;
  while (end < chunks.size() && chunks[end].at - chunks[end - 1].at < kLumpGapMs) ++end;
  return end - chunk;
}

Pace::Pace(const run::Run& run, const Timeline& timeline) : run_(run), timeline_(timeline) {
  struct Gaps {
    std::vector<double> all;
    std::vector<double> calm;  // while no prompt can have been read
  };
  std::map<int, Gaps> by_streams;
  double chunks = 0;
  double lumps = 0;
  double replies = 0;
  for (const run::Record& record : run.requests) {
    if (record.chunks.size() < 2) continue;
    chunks += static_cast<double>(record.chunks.size());
    ++replies;
    for (size_t i = 0, lump = 0; i < record.chunks.size(); i += lump, ++lumps) {
      lump = lump_at(record, i);
      if (i == 0) continue;
      const double from = record.chunks[i - 1].at;
      const double to = record.chunks[i].at;
      const double each = (to - from) / static_cast<double>(lump);
      Gaps& gaps = by_streams[timeline.streams_at((from + to) / 2)];
      gaps.all.push_back(each);
      if (timeline.waiting_within(from, to) == 0) gaps.calm.push_back(each);
    }
  }
  if (lumps > 0 && chunks >= kLeastBuffer * lumps) buffer_ = chunks / lumps;
  if (buffer_ && lumps < 1.5 * replies) return;  // where most replies come whole, a rare gap is no step
  // A rare number of streams may have met nothing but stalls; yet a step takes no longer than its streams one by one.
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

run::Ms Pace::step(int streams) const {
  if (steps_.empty()) return std::nullopt;
  const auto found = steps_.lower_bound(streams);
  return (found == steps_.end() ? std::prev(found) : found)->second;
}

std::vector<Parts> Pace::gaps(const run::Record& record) const {
  const std::vector<double> lengths = run::gaps(record);
  const double own_step = run::median(lengths).value_or(0);
  std::vector<Parts> gaps(lengths.size());
  for (size_t i = 0; i < gaps.size(); ++i) {
    const double from = record.chunks[i].at;
    const double ms = lengths[i];
    const Item work = !record.first_answer || from < *record.first_answer ? Item::thinking : Item::writing;
    gaps[i][work] = ms;
    if (ms < kLumpGapMs) continue;

    const auto lump = static_cast<double>(lump_at(record, i + 1));
    double usual = step(timeline_.streams_at(from + ms / 2)).value_or(ms);
    if (timeline_.waiting_within(from, from + ms) == 0) usual = std::max(usual, own_step);
    // The chunks behind the first of a lump were written during the gap, and held.
    const double held =
        buffer_ || lump >= kLeastBuffer ? std::min(ms * (1 - 1 / lump), (lump - 1) * usual * kStallFactor) : 0;
    const double rest = ms - held;
    const double ordinary = usual * (held > 0 ? 1 : lump);
    gaps[i][!buffer_ && ms <= run_.client_stall.value_or(0) * kStallFactor ? Item::lag : Item::buffering] = held;
    gaps[i][Item::stall] = rest > kStallFactor * ordinary ? rest - ordinary : 0;
    gaps[i][work] = rest - gaps[i][Item::stall];
  }
  return gaps;
}

}  // namespace miser::isolate
