#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace miser::text::jinja {

// Nearly every operation of the language can fail, so failures unwind. Template turns them into a Result.
struct Failure : std::runtime_error {
  enum class Cause { mistake, raised, limit };

  Failure(Cause why, const std::string& message, int where = 0) : runtime_error(message), cause(why), line(where) {}

  Cause cause;
  int line;  // 0 if not known yet
};

[[noreturn]] void throw_failure(Failure::Cause cause, int line, fmt::string_view message, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail_at(int line, fmt::format_string<Args...> message, Args&&... args) {
  throw_failure(Failure::Cause::mistake, line, message, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw_failure(Failure::Cause::mistake, 0, message, fmt::make_format_args(args...));
}

// exceed(100, "steps") says "over the limit of 100 steps".
[[noreturn]] void exceed(size_t limit, const char* unit);

}  // namespace miser::text::jinja
