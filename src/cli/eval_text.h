#pragma once

#include <vector>

#include "cli/eval_subject.h"

// The part of `miser eval` that --text asks for.
namespace miser::cli {

std::vector<const base::Setting*> text_settings();

bool wants_text(const base::Settings& settings);

// Shows its progress on standard error, and prints nothing else. The model and its reference are both in memory.
Result<EvalPart> eval_text(const Subjects& subjects, const base::Settings& settings);

}  // namespace miser::cli
