#pragma once

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {

// Both need the config's head size and context. They set its rope, and under YaRN may lengthen its context.
void read_rope_json(Fields& json, Config& config);
void read_rope_gguf(Fields& gguf, Config& config);

// Sets the keys, and returns the tensor rope_freqs if the keys cannot say it all.
Result<std::vector<float>> write_rope_gguf(const Config& config, std::string_view architecture,
                                           weights::GgufMetadata& out);

}  // namespace miser::model
