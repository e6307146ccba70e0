#pragma once

#include <chrono>

namespace miser::base {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;
using Seconds = std::chrono::duration<double>;  // for estimates, which may be infinite

inline double to_ms(Duration duration) { return std::chrono::duration<double, std::milli>(duration).count(); }
inline double to_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace miser::base
