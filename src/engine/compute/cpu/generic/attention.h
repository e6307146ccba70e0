#pragma once

#include "engine/compute/cpu/generic/float_tile.h"
#include "engine/compute/cpu/generic/math.h"

namespace miser::compute::MISER_ISA {

inline constexpr int kPage = api::kPageTokens;

template <class Element>
inline constexpr bool kScaled = sizeof(typename Element::Stored) == 1;

// Calls put(first dimension, elements) for each vector of a head, and returns the scale of the elements.
template <class Element, class Put>
MISER_INLINE float narrow_head(const float* head, int size, const Put& put) {
  float range = 127;
  if constexpr (kScaled<Element>) {
    Int largest = {};
    for (int d = 0; d < size; d += kLanes) largest = larger(largest, magnitude(load_first(head + d, size - d)));
    range = larger(1e-30F, as<float>(largest_lane(largest)));
  }
  for (int d = 0; d < size; d += kLanes) {
    typename Element::Stored elements[kLanes];
    if constexpr (kScaled<Element>) {
      store_i8(elements, round_to_int(load_first(head + d, size - d) * (127 / range)));
    } else {
      store_f16(elements, load_first(head + d, size - d));
    }
    put(d, elements);
  }
  return range / 127;
}

template <class Element>
void store_kv(const HeadPage& shape, const float* key, const float* value, int slot, std::byte* page) {
  using Stored = typename Element::Stored;
  auto* const keys = reinterpret_cast<Stored*>(page) + slot;
  auto* const values = reinterpret_cast<Stored*>(page + shape.values_at) + slot * kValueChunk;
  const int size = shape.head_size;
  const float key_scale = narrow_head<Element>(key, size, [&](int d, const Stored(&elements)[kLanes]) {
    MISER_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (d + i < size) keys[(d + i) * kPage] = elements[i];
    }
  });
  const float value_scale = narrow_head<Element>(value, size, [&](int d, const Stored(&elements)[kLanes]) {
    __builtin_memcpy(values + d / kValueChunk * kValueChunk * kPage + d % kValueChunk, elements, sizeof elements);
  });
  if constexpr (kScaled<Element>) {
    auto* const scales = reinterpret_cast<float*>(page + shape.scales_at);
    scales[slot] = key_scale;
    scales[kPage + slot] = value_scale;
  }
}

// The factors by which two softmaxes' sums combine.
struct Blend {
  float old_factor;
  float new_factor;

  MISER_INLINE void apply(float* sums, Float more) const {
    store(sums, old_factor < 0 ? more : multiply_add(more, splat(new_factor), load<Float>(sums) * old_factor));
  }
};

// Merges the headers. A negative old_factor says that `into` was empty.
MISER_INLINE Blend blend(Partial more, Partial& into) {
  if (into.total == 0) {
    into = more;
    return {-1, 1};
  }
  const float smaller_factor = exponential(splat(-__builtin_fabsf(more.max - into.max)))[0];
  const Blend factors = more.max > into.max ? Blend{smaller_factor, 1} : Blend{1, smaller_factor};
  into = {larger(more.max, into.max), into.total * factors.old_factor + more.total * factors.new_factor};
  return factors;
}

inline void merge(const std::byte* partial, int padded_size, std::byte* into) {
  const auto& more = *reinterpret_cast<const Partial*>(partial);
  if (more.total == 0) return;
  const Blend factors = blend(more, *reinterpret_cast<Partial*>(into));
  for (int d = 0; d < padded_size; d += kLanes) {
    factors.apply(reinterpret_cast<float*>(into + kPartialSumAt) + d,
                  load<Float>(partial + kPartialSumAt + d * sizeof(float)));
  }
}

// Turns the scores from `begin` to `end`, both on vector bounds, into weights: 0 outside the query's positions.
MISER_INLINE Partial soften(float* scores, int begin, int end, Query query) {
  if (query.last < begin || query.first >= end) return {};
  const auto mask = [&](int at) {
    const Int position = lane_numbers() + at;
    store(scores + at,
          (position >= query.first) & (position <= query.last) ? load<Float>(scores + at) : splat(-kInfinity));
  };
  for (int at = begin; at < query.first; at += kLanes) mask(at);
  for (int at = end - kLanes; at + kLanes - 1 > query.last; at -= kLanes) mask(at);

  Float maxima[2] = {splat(-kInfinity), splat(-kInfinity)};
  for (int at = begin; at < end; at += 2 * kLanes) {
    maxima[0] = larger(maxima[0], load<Float>(scores + at));
    maxima[1] = larger(maxima[1], load<Float>(scores + at + kLanes));
  }
  const float max = largest_lane(larger(maxima[0], maxima[1]));
  Float totals = {};
  for (int at = begin; at < end; at += kLanes) {
    const Float weights = exponential(load<Float>(scores + at) - max);
    store(scores + at, weights);
    totals += weights;
  }
  return {max, lane_sum(totals)};
}

// Some queries against the part of a segment that any of them sees. Positions count from the segment's start.
template <class Element, int Rows>
class AttentionTile {
 public:
  MISER_INLINE AttentionTile(const SegmentAttention& job, int first_query)
      : job_(job),
        first_query_(first_query),
        origin_(job.segment * kSegment),
        begin_(larger(0, job.queries[first_query].first - origin_)),
        end_(smaller(kSegment, job.queries[first_query + Rows - 1].last + 1 - origin_)),
        first_page_(begin_ / kPage),
        end_page_((end_ + kPage - 1) / kPage) {}

  [[gnu::noinline]] void run() {
    if (begin_ >= end_) return;
    score();
    if constexpr (kScaled<Element>) scale_scores(0);
    for (int row = 0; row < Rows; ++row) {
      const Query query = job_.queries[first_query_ + row];
      const Partial found =
          soften(scores_[row], first_page_ * kPage, end_page_ * kPage, {query.first - origin_, query.last - origin_});
      sees_[row] = found.total != 0;
      if (sees_[row]) blends_[row] = blend(found, *reinterpret_cast<Partial*>(partial(row)));
    }
    if constexpr (kScaled<Element>) scale_scores(kPage);
    gather_values();
  }

 private:
  static constexpr int kElementBytes = sizeof(typename Element::Stored);
  static constexpr int kChunkBytes = kValueChunk * kPage * kElementBytes;
  // As much of a line as the registers hold.
  static constexpr int kVectors = [] {
    int vectors = kPage / kLanes;
    while (vectors > 2 && vectors * Rows + (Rows < vectors ? Rows : vectors) >= kRegisters) vectors /= 2;
    return vectors;
  }();
  static constexpr int kWidth = kVectors * kLanes;

  MISER_INLINE const std::byte* page(int index) const {
    return job_.head + static_cast<int64_t>(job_.pages[origin_ / kPage + index]) * job_.page_bytes;
  }

  MISER_INLINE std::byte* partial(int row) const {
    return job_.partials + (first_query_ + row) * (kPartialSumAt + job_.shape.padded_size * sizeof(float));
  }

  MISER_INLINE void score() {
    const int size = job_.shape.head_size;
    for (int index = first_page_; index < end_page_; ++index) {
      const std::byte* ahead = index + 1 < end_page_ ? page(index + 1) : page(first_page_) + job_.shape.values_at;
      for (int slot = 0; slot < kPage; slot += kWidth) {
        Float sums[Rows][kVectors] = {};
        float_tile<Element, kPage>(job_.vectors + first_query_ * size, size, page(index) + slot * kElementBytes, size,
                                   ahead, sums);
        store_tile(&scores_[0][index * kPage + slot], kSegment, sums);
      }
    }
  }

  // By the keys' scales (`which` is 0) or the values' (kPage).
  MISER_INLINE void scale_scores(int which) {
    for (int at = first_page_ * kPage; at < end_page_ * kPage; at += kLanes) {
      const auto scales = load<Float>(page(at / kPage) + job_.shape.scales_at + (which + at % kPage) * sizeof(float));
      for (auto& row : scores_) store(row + at, load<Float>(row + at) * scales);
    }
  }

  MISER_INLINE void gather_values() {
    for (int d = 0; d < job_.shape.padded_size; d += kWidth) {
      const int64_t chunk = job_.shape.values_at + d / kValueChunk * kChunkBytes;
      Float sums[Rows][kVectors] = {};
      for (int index = first_page_; index < end_page_; ++index) {
        const int from = larger(begin_, index * kPage);
        const int to = smaller(end_, (index + 1) * kPage);
        const std::byte* ahead =
            index + 1 < end_page_ ? page(index + 1) + chunk : page(first_page_) + chunk + kChunkBytes;
        const std::byte* lines = page(index) + chunk + (from % kPage * kValueChunk + d % kValueChunk) * kElementBytes;
        float_tile<Element, kValueChunk>(&scores_[0][from], kSegment, lines, to - from, ahead, sums);
      }
      MISER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        if (!sees_[row]) continue;
        auto* const into = reinterpret_cast<float*>(partial(row) + kPartialSumAt) + d;
        MISER_UNROLL
        for (int v = 0; v < kVectors; ++v) blends_[row].apply(into + v * kLanes, sums[row][v]);
      }
    }
  }

  alignas(64) float scores_[Rows][kSegment];
  Blend blends_[Rows];
  bool sees_[Rows];
  const SegmentAttention& job_;
  int first_query_;
  int origin_;
  int begin_;
  int end_;
  int first_page_;
  int end_page_;
};

template <class Element>
void attend(const SegmentAttention& job) {
  for_each_tile(job.count, [&]<int Rows>(int first) { AttentionTile<Element, Rows>(job, first).run(); });
}

}  // namespace miser::compute::MISER_ISA
