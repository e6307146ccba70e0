// Sampling as api::Sampling defines it, without sorting. A block has a row, and each warp a range of its tokens.
//
// The tokens near the best are collected as keys, in the order of their ids. Top-k and top-p then search for the least
// key that stays, bit by bit.

#include <algorithm>

#include "engine/compute/cuda/kernels/threads.h"

namespace miser::compute::cuda {
namespace {

// The score of a banned token is finite, so that only a broken model looks broken.
constexpr float kLowestScore = -FLT_MAX / 2;
constexpr int kLoadsInFlight = 4;

// Keys order tokens by score, and among equals put the lowest id first. None is 0.
__device__ uint64_t key_of(float score, int token) {
  const uint32_t bits = __float_as_uint(score + 0.0F);  // one zero
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(token);
}

__device__ int token_of(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }

__device__ float score_of(uint64_t key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffff : ~bits);
}

struct One {
  __device__ float operator()(float /*score*/) const { return 1; }
};

struct Weight {
  float best, sharpness;

  __device__ float operator()(float score) const { return expf((score - best) * sharpness); }
};

// All of a block's threads make the same calls.
class Candidates {
 public:
  __device__ Candidates(const float* scores, const uint64_t* mask, int tokens, uint64_t* keys)
      : scores_(scores),
        mask_(mask),
        tokens_(tokens),
        begin_(min(tokens, warp_index() * padded(parts_of(tokens, warp_count()), kLanes))),
        end_(min(tokens, begin_ + padded(parts_of(tokens, warp_count()), kLanes))),
        keys_(keys + begin_) {}

  __device__ uint64_t best_of_all() const {
    uint64_t best = 0;
#pragma unroll 8
    for (int token = begin_ + lane_index(); token < end_; token += kLanes)
      best = Most()(best, key_of(score(token), token));
    return over_block(best, Most());
  }

  __device__ float mass_of_all(Weight weight) const {
    float mass = 0;
#pragma unroll 8
    for (int token = begin_ + lane_index(); token < end_; token += kLanes) mass += weight(score(token));
    return over_block(mass, Sum());
  }

  __device__ void collect(float lowest) {
    count_ = 0;
    for (int first = begin_; first < end_; first += kLoadsInFlight * kLanes) {
      float own[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int token = first + i * kLanes + lane_index();
        own[i] = token < end_ ? score(token) : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const unsigned taken = __ballot_sync(kWholeWarp, own[i] >= lowest);
        if (own[i] >= lowest) {
          keys_[count_ + __popc(taken & ((1U << lane_index()) - 1))] =
              key_of(own[i], first + i * kLanes + lane_index());
        }
        count_ += __popc(taken);
      }
    }
    __syncwarp();
  }

  // Looks ever further below the best score, in steps of `unit`, until it has found enough.
  template <class Measure>
  __device__ void collect_enough(float best, float unit, float lowest, Measure measure, float wanted) {
    for (int depth = 6;; depth *= 2) {
      const float floor = depth > 24 ? lowest : fmaxf(lowest, best - static_cast<float>(depth) * unit);
      collect(floor);
      if (sum_from(0, measure) >= wanted || floor == lowest) return;
    }
  }

  template <class Measure>
  __device__ float sum_from(uint64_t least, Measure measure) const {
    return over_block(own_sum(least, measure), Sum());
  }

  // The key at which the best candidates have reached `wanted`, or one below them all.
  template <class Measure>
  __device__ uint64_t reach(Measure measure, float wanted) const {
    const int token_bits = 32 - __clz(tokens_);
    uint64_t least = 0xffffffffU >> token_bits << token_bits;
    for (int bit = 63; bit >= 0; bit = bit == 32 ? token_bits - 1 : bit - 1) {
      if (const uint64_t higher = least | uint64_t{1} << bit; sum_from(higher, measure) >= wanted) least = higher;
    }
    return least;
  }

  __device__ uint64_t best_below(uint64_t limit) const {
    uint64_t best = 0;
    for (int i = lane_index(); i < count_; i += kLanes) best = Most()(best, keys_[i] < limit ? keys_[i] : 0);
    return over_block(best, Most());
  }

  // The candidate at which their weights, in the order of their ids, pass `uniform` of their sum. 0 if rounding left a
  // sliver over.
  __device__ uint64_t draw(uint64_t least, Weight weight, float uniform) const {
    __shared__ float masses[kLanes];
    const float mass = over_lanes(own_sum(least, weight), Sum());
    if (lane_index() == 0) masses[warp_index()] = mass;
    __syncthreads();
    float total = 0;
    float before = 0;
    for (int warp = 0; warp < warp_count(); ++warp) {
      if (warp == warp_index()) before = total;
      total += masses[warp];
    }
    const float target = uniform * total;
    const bool is_here = before <= target && target < before + mass;
    return over_block(is_here ? passing(least, weight, target - before) : 0, Most());
  }

 private:
  __device__ float score(int token) const {
    const float finite = fminf(fmaxf(scores_[token], -FLT_MAX), FLT_MAX);
    return mask_ == nullptr || (mask_[token / 64] >> token % 64 & 1) != 0 ? finite : -FLT_MAX;
  }

  template <class Measure>
  __device__ float own_sum(uint64_t least, Measure measure) const {
    float sum = 0;
#pragma unroll 4
    for (int i = lane_index(); i < count_; i += kLanes) sum += keys_[i] >= least ? measure(score_of(keys_[i])) : 0;
    return sum;
  }

  __device__ uint64_t passing(uint64_t least, Weight weight, float left) const {
    for (int first = 0; first < count_; first += kLanes) {
      const uint64_t key = first + lane_index() < count_ ? keys_[first + lane_index()] : 0;
      const float own = key != 0 && key >= least ? weight(score_of(key)) : 0;
      float so_far = own;
#pragma unroll
      for (int step = 1; step < kLanes; step *= 2) {
        const float earlier = __shfl_up_sync(kWholeWarp, so_far, step);
        if (lane_index() >= step) so_far += earlier;
      }
      const unsigned past = __ballot_sync(kWholeWarp, own > 0 && so_far > left);
      if (past != 0) return __shfl_sync(kWholeWarp, key, __ffs(static_cast<int>(past)) - 1);
      left -= __shfl_sync(kWholeWarp, so_far, kLanes - 1);
    }
    return 0;
  }

  const float* scores_;
  const uint64_t* mask_;
  int tokens_, begin_, end_;
  uint64_t* keys_;  // this warp's
  int count_ = 0;
};

// Applies the cap. Returns the best key, or all ones if a logit is not finite.
__device__ uint64_t open_logits(float* logits, int tokens, float cap) {
  uint64_t best = 0;
  const auto note = [&](float logit, int token) {
    best = Most()(best, fabsf(logit) <= FLT_MAX ? key_of(logit, token) : ~uint64_t{0});
  };
  if (cap > 0) {
    for (int token = thread_index(); token < tokens; token += thread_count()) {
      if (fabsf(logits[token]) <= FLT_MAX) logits[token] = cap * tanhf(logits[token] / cap);
    }
  }
#pragma unroll 8
  for (int token = thread_index(); token < tokens; token += thread_count()) note(logits[token], token);
  return over_block(best, Most());
}

__device__ void adjust(const Draw& draw, const float* logits, int tokens, int* counts, float* scores) {
  for (int token = thread_index(); token < tokens; token += thread_count()) counts[token] = 0;
  __syncthreads();
  // Bit 0 says that a token is in the prompt; the other bits count it in the reply.
  for (int i = thread_index(); i < draw.history.size; i += thread_count()) {
    int* const count = counts + draw.history.data[i];
    i < draw.prompt_tokens ? atomicOr(count, 1) : atomicAdd(count, 2);
  }
  __syncthreads();
  for (int token = thread_index(); token < tokens; token += thread_count()) {
    float score = logits[token];
    const int count = counts[token];
    if (count > 0) score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    if (count > 1) score -= draw.presence_penalty + __fmul_rn(draw.frequency_penalty, static_cast<float>(count >> 1));
    scores[token] = score;
  }
  __syncthreads();
  for (int i = thread_index(); i < draw.biases.size; i += thread_count())
    atomicAdd(scores + draw.biases.data[i].token, draw.biases.data[i].bias);
  __syncthreads();
  for (int i = thread_index(); i < draw.banned.size; i += thread_count()) scores[draw.banned.data[i]] = -FLT_MAX;
  __syncthreads();
}

__device__ int choose(const Draw& draw, Candidates& candidates, uint64_t best_key, int tokens) {
  const float best = score_of(best_key);
  if (draw.temperature == 0 || best < kLowestScore) return token_of(best_key);
  const float temperature = fmaxf(draw.temperature, 1e-30F);
  const Weight weight = {best, 1 / temperature};
  const float lowest = fmaxf(kLowestScore, best + logf(draw.min_p) * temperature);
  const bool has_top_k = draw.top_k > 0 && draw.top_k < tokens;
  uint64_t least = 0;
  float nucleus = 0;
  if (has_top_k) {
    candidates.collect_enough(best, 1, kLowestScore, One(), static_cast<float>(draw.top_k));
    least = candidates.reach(One(), static_cast<float>(draw.top_k));
    nucleus = draw.top_p * candidates.sum_from(least, weight);
  } else if (draw.top_p < 1) {
    nucleus = draw.top_p * candidates.mass_of_all(weight);
    candidates.collect_enough(best, temperature, lowest, weight, nucleus);
  } else {
    candidates.collect(lowest);
  }
  if (draw.top_p < 1) least = Most()(least, candidates.reach(weight, nucleus));
  const uint64_t drawn = candidates.draw(Most()(least, key_of(lowest, tokens)), weight, draw.uniform);
  return token_of(drawn == 0 ? best_key : drawn);
}

__global__ void __launch_bounds__(1024) sample_rows(Sample op, SampleRoom room) {
  take_turn();
  const int row = block_index();
  if (row >= op.step->outputs.count) return;
  const Draw& draw = op.step->draws[row];
  const int tokens = op.logits.width;
  float* const logits = op.logits.row(row);
  float* const scores = room.work + row * op.logits.stride * SampleRoom::kFloatsPerLogit;
  auto* const keys = reinterpret_cast<uint64_t*>(scores + op.logits.stride);
  Drawn& result = room.results[row];
  const bool writes = thread_index() == 0;

  const uint64_t best_key = open_logits(logits, tokens, op.cap);
  if (best_key == ~uint64_t{0}) {
    if (writes) result.chosen = {api::Sampled::kFailed, 0}, result.top_count = 0, result.rank = 0;
    return;
  }
  const bool adjusts = draw.history.size + draw.biases.size + draw.banned.size > 0;
  if (adjusts) adjust(draw, logits, tokens, reinterpret_cast<int*>(keys), scores);
  Candidates allowed(adjusts ? scores : logits, draw.mask, tokens, keys);
  const int token =
      draw.given >= 0
          ? draw.given
          : choose(draw, allowed, adjusts || draw.mask != nullptr ? allowed.best_of_all() : best_key, tokens);
  const int top_count = min(max(draw.top_logprobs, 0), tokens);
  if (writes) result.chosen = {token, 0}, result.top_count = top_count, result.rank = 0;
  if (draw.top_logprobs < 0) return;

  Candidates all(logits, nullptr, tokens, keys);
  const float best = score_of(best_key);
  const float log_total = logf(all.mass_of_all({best, 1}));
  if (writes) result.chosen.logprob = logits[token] - best - log_total;
  if (draw.given >= 0) {
    all.collect(logits[token]);
    // Of equal logits, token 0 has the highest key.
    const float likelier = all.sum_from(key_of(logits[token], 0) + 1, One());
    if (writes) result.rank = 1 + static_cast<int>(likelier);
  }
  if (top_count > 0) all.collect_enough(best, 1, -FLT_MAX, One(), static_cast<float>(top_count));
  uint64_t key = ~uint64_t{0};
  for (int rank = 0; rank < top_count; ++rank) {
    key = all.best_below(key);
    if (writes) result.top[rank] = {token_of(key), score_of(key) - best - log_total};
  }
}

}  // namespace

cudaError_t enqueue(const Sample& op, const Extent& extent, SampleRoom room) {
  const int warps = std::min(parts_of(op.logits.width, 16 * kLanes), kLanes);
  return launch(sample_rows, dim3(extent.rows), warps, 0, extent, op, room);
}

}  // namespace miser::compute::cuda
