#pragma once

#include <cstdint>

// The loops that shrinking spends its time in, compiled for each instruction set. Only plain data crosses this seam,
// since an inline function that two of those files share might be linked from either.
namespace miser::shrink {

// Row-major.
struct View {
  float* data;
  int64_t rows;
  int64_t cols;
  int64_t stride;
};

inline constexpr int kMaxGroup = 32;    // weights that share a scale
inline constexpr int kSearchRows = 16;  // GroupSearch takes a multiple of this
inline constexpr int kSearchWays = 4;   // and a multiple of this many candidates

// A grid to try, relative to the one that just covers a group. Without an offset, its step is `first` times that one's,
// and may be mirrored. With one, its ends lie `first` and `second` steps further in.
struct Candidate {
  float first;
  float second;
};

// The grids that a type can store: a weight is step * level + start.
struct GridFamily {
  int group;
  float lowest;  // level
  float highest;
  const int8_t* levels;  // 16 uneven ones, or nullptr for whole numbers
  bool has_start;
  // A step is this many units, and a start from 0 to as many. If both are 0, each is any f16.
  float fewest_units;
  float most_units;
  const Candidate* candidates;
  int candidate_count;
};

// Rounds one group of columns in many rows. Views are [column][row].
//
// The loss of a row is |errors * factor + carried|^2. Columns are rounded from the last to the first, each aiming to
// cancel what the later ones left. That is done on every candidate grid, and the one with the least loss is kept.
struct GroupSearch {
  const GridFamily* grids;
  View factor;    // lower triangular
  View weights;   // become the errors: each less what it was rounded to
  View carried;   // become the levels
  float* steps;   // by row: comes in as the unit
  float* starts;  // likewise
};

struct Kernels {
  // c += transpose(a) * b
  void (*add_transposed_product)(View a, View b, View c);
  // Replaces the lower triangle by its Cholesky factor. False if the matrix is not positive definite.
  bool (*factorize)(View matrix);
  // b = inverse(lower) * b, and b = inverse(transpose(lower)) * b
  void (*solve)(View lower, View b);
  void (*solve_transposed)(View lower, View b);

  void (*search)(const GroupSearch& search);

  void (*log_softmax)(float* logits, int64_t count);
  double (*divergence)(const float* reference, const float* other, int64_t count);  // of log-probabilities
};

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

}  // namespace miser::shrink
