#pragma once

#include <algorithm>
#include <cstdint>

#include "core/base/memory.h"
#include "core/base/thread_pool.h"

// What the CPU back end's ops work with.
namespace miser::compute {

using Member = base::ThreadPool::Member;

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

// A buffer of activations.
struct FloatRows {
  float* data = nullptr;
  int width = 0;
  int64_t stride = 0;
  int capacity = 0;

  float* row(int64_t index) const { return data + index * stride; }
  FloatRows from(int index) const { return {row(index), width, stride, capacity - index}; }
};

inline void scale_row(const float* in, int size, float factor, float* out) {
  std::transform(in, in + size, out, [factor](float value) { return value * factor; });
}

// Memory that is sized while a model loads. Growing abandons the old block, which no step has touched yet.
template <class T>
class Scratch {
 public:
  Status reserve(base::Arena& arena, int64_t count) {
    if (count <= size_) return {};
    MISER_ASSIGN(data_, arena.allocate<T>(count));
    size_ = count;
    return {};
  }
  T* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  T* data_ = nullptr;
  int64_t size_ = 0;
};

// Calls work(row) for this thread's fixed part of the rows, and does not wait for the other threads.
template <class Work>
void for_own_rows(const Member& member, int rows, const Work& work) {
  const auto bound = [&](int index) { return static_cast<int>(divide_up(int64_t{rows} * index, member.threads())); };
  for (int row = bound(member.index()), end = bound(member.index() + 1); row < end; ++row) work(row);
}

}  // namespace miser::compute
