#include "engine/model/family.h"
#include "engine/model/rope.h"

// Llama with one sliding window on every layer.
namespace miser::model {
namespace {

void mistral_from_json(Fields& json, Config& config) {
  read_shared_json(json, {.context = 131072}, config);
  read_rope_json(json, {}, config);
  if (json.has("layer_types")) json.refuse("layer_types", "is not supported for mistral");
  slide_all(read_window(json), config);
}

}  // namespace

const Family kMistral = {"mistral", mistral_from_json, "llama", nullptr, compute::Rope::Pairs::adjacent};

}  // namespace miser::model
