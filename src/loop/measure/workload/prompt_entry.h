#pragma once

#include "loop/measure/workload/fields.h"
#include "loop/measure/workload/script.h"

// The ways in which one object of a file can give its own prompt.
namespace miser::measure {

bool has_prompt(const Fields& entry);

// Without steps if the entry has nothing to ask, as some in ShareGPT's files have.
Result<Script> read_prompt_entry(const Fields& entry);

// A question about a passage, in SQuAD's form.
Result<Script> read_squad_question(const std::string& passage, const Fields& question);

Field output_tokens_field(const Fields& entry);

}  // namespace miser::measure
