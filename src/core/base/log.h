#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace miser::base {

// Writes one line to standard error. Control characters are escaped, so text from a user or a file stays text.
void log_line(std::string_view line);

template <class... Args>
void log(fmt::format_string<Args...> message, Args&&... args) {
  log_line(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace miser::base
