#pragma once

#include "core/base/result.h"
#include "engine/model/fields.h"
#include "engine/model/model.h"
#include "engine/weights/checkpoint.h"

namespace miser::model {

// Sets the description's generation. A stop token outside `vocabulary` is left out, with a note.
Status read_generation(const weights::Checkpoint& checkpoint, Fields& config, int vocabulary, Description& description);

}  // namespace miser::model
