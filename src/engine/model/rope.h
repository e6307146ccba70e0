#pragma once

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {

// Both need the config's head size and context. They set its rope, and under YaRN may lengthen its context.
void read_rope_json(Fields& json, Config& config);
void read_rope_gguf(Fields& gguf, Config& config);

}  // namespace miser::model
