#pragma once

#include <string>

#include "cli/stage_progress.h"
#include "core/base/settings.h"
#include "loop/shrink/original.h"
#include "loop/shrink/workshop.h"

// The text that `shrink` and `eval` run a model on, and what they run it with.
namespace miser::cli {

// Reads isa and threads. Both arguments must outlive it.
Result<shrink::Workshop> make_workshop(const base::Settings& settings, StageProgress& progress);

// A UTF-8 text file in samples of up to `length` tokens; at least one. CRLF and CR count as LF.
Result<shrink::Samples> read_text_samples(const std::string& path, const text::Tokenizer& tokenizer, int length);

// By its extension.
bool is_workload_file(const std::string& path);

// The first prompt of each conversation in a workload file, as the model would get it.
Result<shrink::Samples> read_prompt_samples(const std::string& path, const shrink::Original& original);

}  // namespace miser::cli
