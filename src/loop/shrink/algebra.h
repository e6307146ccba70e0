#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "core/base/thread_pool.h"
#include "loop/shrink/matrix.h"

namespace miser::shrink {

// The kernels of one instruction set, and threads to run them on. Results do not depend on how many those are.
class Algebra {
 public:
  // `isa` is the name of one of the engine's that this CPU runs, or "auto".
  static Result<Algebra> create(std::string_view isa, int threads);

  const Kernels& kernels() const { return *kernels_; }

  // Calls work(first, count) on some thread for each run of up to `size` of `total` items.
  void in_runs(int64_t total, int64_t size, const std::function<void(int64_t, int64_t)>& work) const;

  // sum += transpose(a) * b
  void add_moments(const Matrix& a, const Matrix& b, Matrix& sum) const;
  // The same for b = a. Only the lower triangle of `sum` counts.
  void add_moments(const Matrix& a, Matrix& sum) const;

 private:
  Algebra(const Kernels& kernels, std::unique_ptr<base::ThreadPool> pool)
      : kernels_(&kernels), pool_(std::move(pool)) {}

  const Kernels* kernels_;
  std::unique_ptr<base::ThreadPool> pool_;
};

}  // namespace miser::shrink
