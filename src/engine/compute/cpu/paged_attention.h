#pragma once

#include <span>
#include <vector>

#include "engine/compute/cpu/kv_cache.h"

namespace miser::compute {

struct AttentionOp {
  std::span<const Row> rows;
  FloatRows qkv;
  const KvCache* cache = nullptr;
  int query_heads = 0;
  float scale = 1;
  int window = 0;
  FloatRows out;
  bool bidirectional = false;
  float soft_cap = 0;
  bool past_only = false;

  Query sees(const Row& row) const {
    if (bidirectional) return {0, row.sequence->rows() - 1};
    return {window > 0 ? std::max(0, row.position + 1 - window) : 0, row.position - (past_only ? 1 : 0)};
  }
};

// Divides attention among threads. A task is the queries of one sequence that share a KV head, so that they read its
// pages together. When tasks are too few to keep the threads level, long ones are split by segment.
class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, int threads) : kernels_(kernels), workers_(threads) {}

  Status reserve(base::Arena& arena, const HeadPage& shape, int rows);
  void run(const AttentionOp& op, base::ThreadPool& pool);

 private:
  // Some consecutive rows of one sequence.
  struct Span {
    int first_row = 0;
    int rows = 0;
    int first_segment = 0;
    int segments = 0;
    bool split = false;
    int64_t first_task = 0;     // among those of one KV head
    int64_t first_partial = 0;  // likewise, if split
  };

  struct Task {
    const Span& span;
    int head;
    int part;  // of a split span
  };

  // One thread's.
  struct Worker {
    Scratch<float> vectors;
    Scratch<std::byte> results;
  };

  void plan(const AttentionOp& op);
  static SegmentPages pages_of(const AttentionOp& op, const Task& task, int segment);
  void attend(const AttentionOp& op, const Task& task, const Task& next, Worker& worker) const;
  void merge(const AttentionOp& op, const Span& span, int head, Worker& worker) const;
  std::byte* split_partials(const AttentionOp& op, const Span& span, int head, int64_t part) const;

  const Kernels& kernels_;
  std::vector<Worker> workers_;
  std::vector<Span> spans_;
  int64_t tasks_ = 0;         // for one KV head
  int64_t partials_ = 0;      // likewise
  Scratch<std::byte> split_;  // [KV head][span][segment][query]
};

}  // namespace miser::compute
