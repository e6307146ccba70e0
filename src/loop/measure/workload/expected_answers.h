#pragma once

#include <optional>
#include <string>

#include "loop/measure/workload/file_contents.h"

namespace miser::measure {

// Gives a scorer and a task to each step whose reply can be scored, and notes what is chosen or left out. Entries
// that name no scorer get `chosen`, or else one that fits the file's answers. A reply is not scored if its length is
// forced, as all are with `all_forced`. Returns the scorers' names, or "" if nothing is scored. Errors name the line.
Result<std::string> prepare_scoring(FileContents& contents, std::optional<run::Scorer> chosen, bool all_forced);

}  // namespace miser::measure
