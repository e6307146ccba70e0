#pragma once

#include <string_view>

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {

// How one family's files configure the decoder. Each is defined in families/ and listed in config.cc.
struct Family {
  std::string_view model_type;
  void (*from_json)(Fields& json, Config& config) = nullptr;
  std::string_view gguf_architecture;  // which may be another family's too
  void (*from_gguf)(Fields& gguf, Config& config) =
      nullptr;  // gets the keys under the architecture's name; null if another reads them
  compute::Rope::Pairs gguf_pairs = compute::Rope::Pairs::halves;  // converters may reorder the rows of Q and K
};

extern const Family kLlama;
extern const Family kMistral;
extern const Family kQwen2;
extern const Family kQwen3;

const Family& family_of(const Config& config);

// What a family's config.json means by leaving a key out, where families differ.
struct JsonDefaults {
  int context = 0;
  std::optional<int> head_size;  // else width / query heads
};

// The keys that all families share.
void read_shared_json(Fields& json, const JsonDefaults& defaults, Config& config);
void read_shared_gguf(Fields& gguf, Config& config);

// Qwen's keys for sliding windows on some of the layers.
void read_layer_windows_json(Fields& json, Config& config);
void read_layer_windows_gguf(Fields& gguf, Config& config);

// config.json's sliding_window: 0 if it is null, and transformers' default if it is absent.
int read_window(Fields& json);

}  // namespace miser::model
