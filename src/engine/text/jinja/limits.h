#pragma once

#include <cstddef>
#include <cstdint>

namespace miser::text::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr int kMaxNesting = 100;           // of blocks and brackets in the source
inline constexpr int kMaxExpressionHeight = 500;  // a chain of n operators is n high
// Reaching this takes up to 2 MiB of stack.
inline constexpr int kMaxStackLevels = 2000;  // blocks and expressions under way at once, through all macro calls
inline constexpr int kMaxValueDepth = 256;    // lists and dicts inside each other
inline constexpr size_t kMaxArguments = 1000;
inline constexpr int64_t kMaxRangeItems = 100'000;           // as in jinja2's sandbox
inline constexpr size_t kMaxStringBytes = size_t{64} << 20;  // the output is a string too
inline constexpr int64_t kMaxSteps = 50'000'000;
inline constexpr size_t kMaxMemoryBytes = size_t{512} << 20;

// What one rendering may use. A step is an expression, a statement, an item visited, or 32 bytes handled in bulk.
struct Allowance {
  int64_t steps = kMaxSteps;
  size_t memory_bytes = kMaxMemoryBytes;  // held at one time
};

}  // namespace miser::text::jinja
