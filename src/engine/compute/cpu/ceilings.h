#pragma once

#include <memory>
#include <string_view>

#include "core/base/memory.h"
#include "core/base/thread_pool.h"

namespace miser::compute {

struct Kernels;

// The most that some threads can do, in operations (two to a multiply-add) or bytes a second.
struct Ceilings {
  double int8 = 0;  // exact dot products of 8-bit codes. Without VNNI, narrower codes can go faster.
  double f32 = 0;
  double memory = 0;  // reads
};

// Kept between measurements, since a shared machine's ceilings move by the minute.
class CeilingProbe {
 public:
  static Result<std::unique_ptr<CeilingProbe>> create(std::string_view isa, int threads);

  // Takes about a fifth of a second.
  Ceilings measure();

 private:
  template <class Work>
  double best_rate(const Work& work);

  const Kernels* kernels_ = nullptr;
  std::unique_ptr<base::ThreadPool> pool_;
  base::Arena arena_;
  std::byte* memory_ = nullptr;
  int64_t pieces_ = 0;
};

}  // namespace miser::compute
