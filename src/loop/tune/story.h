#pragma once

#include "loop/report/story.h"
#include "loop/tune/search/tuner.h"

// A tuning in words.
namespace miser::tune {

// Lines of progress.
std::string pass_begun(const Pass& pass, const run::Slo& slo);
std::string pass_ended(const Pass& pass, const run::Slo& slo);

// Why a config has the change of this pass.
std::vector<std::string> reasons_for(const Pass& pass, const run::Slo& slo);

std::string headline_of(const Tuning& tuning);

report::Story story_of(const Tuning& tuning, std::optional<double> hourly_price);

}  // namespace miser::tune
