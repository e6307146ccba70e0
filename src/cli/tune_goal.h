#pragma once

#include "core/base/settings.h"
#include "loop/measure/plan.h"
#include "loop/measure/workload/workload.h"
#include "loop/tune/search/tuner.h"

// The settings that say what a tuning is to reach, and with how much.
namespace miser::cli {

inline constexpr base::Setting kMaxQualityLoss{
    .name = "max-quality-loss",
    .unit = "SHARE",
    .help =
        "How far accuracy, or else agreement with the untuned replies, may fall, such as 2% for two points. Without "
        "it, no change may alter an answer.",
};
inline constexpr base::Setting kTimeBudget{
    .name = "time-budget",
    .kind = base::Setting::Kind::duration,
    .unit = "TIME",
    .preset = "1h",
    .max = measure::kMaxDurationMs,
    .help = "No further change is tried after this long. The last run and the confirmation come on top.",
};
inline constexpr base::Setting kTuningRequests{
    .name = "requests",
    .kind = base::Setting::Kind::integer,
    .unit = "N",
    .min = 1,
    .max = 100'000,
    .help = "The requests of each run that tunes. Without it, those of half a minute, from 20 to 200.",
};
inline constexpr base::Setting kConfirmRequests{
    .name = "confirm-requests",
    .kind = base::Setting::Kind::integer,
    .unit = "N",
    .preset = "100",
    .min = 1,
    .max = 100'000,
    .help = "How many unseen requests confirm the result, or make up each run of --predict.",
};

Result<tune::Goal> goal_from(const base::Settings& settings, const measure::Plan& plan,
                             const measure::Workload& workload);

}  // namespace miser::cli
