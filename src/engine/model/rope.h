#pragma once

#include <optional>

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {

// What a family's files mean by leaving a key out, and what they may have.
struct RopeDefaults {
  double base = 10000;
  std::optional<double> share;       // of a head that is rotated. Without it, only whole heads are supported
  std::optional<double> proportion;  // of the pairs that turn at all, if there are no parameters
  bool is_long_rope = false;         // if it is scaled
};

// All need the config's layers and context. They set its rope, and under YaRN may lengthen its context.
void read_rope_json(Fields& json, const RopeDefaults& defaults, Config& config);
void read_rope_gguf(Fields& gguf, const RopeDefaults& defaults, Config& config);
// These set its local rope too. `defaults` are the global one's.
void read_two_ropes_json(Fields& json, const RopeDefaults& defaults, Config& config);
void read_two_ropes_gguf(Fields& gguf, const RopeDefaults& defaults, Config& config);

// Under LongRoPE the frequencies would change as a sequence grows, and every stored key with them. So the context
// decides for all sequences: the one asked for, or else the short one.
void settle_long_rope(std::optional<int> asked_context, Config& config);

// Sets the keys, and returns the tensor rope_freqs if the keys cannot say it all.
Result<std::vector<float>> write_rope_gguf(const RopeConfig& rope, std::string_view architecture,
                                           weights::GgufMetadata& out);

}  // namespace miser::model
