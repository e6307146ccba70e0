#pragma once

// What the op tests share. Each runs once for every instruction set of this build, and is skipped if the CPU lacks it.
// It also runs on the CUDA back end, through the host shim.

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "engine/compute/cpu/cpu_backend.h"
#include "engine/compute/cpu/isa/choose.h"
#include "engine/compute/cuda/cuda_backend.h"
#include "engine/compute/op_suite/specimens.h"
#include "engine/compute/reference/reference_backend.h"

namespace miser::compute {

inline std::vector<Isa> subjects() {
  std::vector<Isa> all = built_isas();
#ifdef MISER_HAS_SHIM
  all.push_back({.name = "cuda", .usable = true});
#endif
  return all;
}

class OpTest : public testing::TestWithParam<Isa>, protected Specimens {
 protected:
  void SetUp() override {
    if (!GetParam().usable) GTEST_SKIP() << "this CPU lacks " << GetParam().name;
  }

  static bool is_cuda() { return GetParam().name == "cuda"; }

  static std::unique_ptr<Backend> tested(int threads = 2) {
#ifdef MISER_HAS_SHIM
    if (is_cuda()) return *make_cuda_backend(threads);
#endif
    auto backend = *make_cpu_backend(GetParam().name, threads);
    EXPECT_EQ(backend->name(), "cpu " + std::string(GetParam().name));
    return backend;
  }

  static Buffer buffer_of(Backend& backend, const std::vector<Floats>& rows) {
    const Buffer buffer = *backend.create_buffer(static_cast<int>(rows.size()), static_cast<int>(rows[0].size()));
    for (int r = 0; r < std::ssize(rows); ++r) backend.write_row(buffer, r, rows[r]);
    return buffer;
  }

  static std::vector<Floats> rows_of(const Backend& backend, Buffer buffer, size_t rows, size_t width) {
    std::vector<Floats> values(rows, Floats(width));
    for (int r = 0; r < std::ssize(values); ++r) backend.read_row(buffer, r, values[r]);
    return values;
  }

  template <class Ops>
  static api::StepResult step(Backend& backend, const api::SequenceStep& sequence, const Ops& ops) {
    const api::StepPlan plan = {{sequence}};
    api::StepResult result;
    backend.begin(plan);
    ops();
    backend.finish(result);
    return result;
  }
};

inline std::string isa_label(const testing::TestParamInfo<Isa>& info) {
  std::string name(info.param.name);
  std::ranges::replace(name, '-', '_');
  return name;
}

inline void PrintTo(const Isa& isa, std::ostream* out) { *out << isa.name; }

#define MISER_FOR_EACH_SUBJECT(suite) INSTANTIATE_TEST_SUITE_P(Isa, suite, testing::ValuesIn(subjects()), isa_label)
#define MISER_CPU_ONLY \
  if (is_cuda()) GTEST_SKIP() << "the CUDA back end does not promise this"

}  // namespace miser::compute
