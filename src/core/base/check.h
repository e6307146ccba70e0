#pragma once

namespace miser::base {

[[noreturn]] void check_failed(const char* condition, const char* file, int line);

}  // namespace miser::base

// An invariant of miser's own, checked in every build. Input must never be able to break one: it gets a Result.
#define MISER_CHECK(condition) \
  (__builtin_expect(!!(condition), 1) ? void() : ::miser::base::check_failed(#condition, __FILE__, __LINE__))
