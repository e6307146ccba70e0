#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/fields.h"
#include "engine/weights/checkpoint.h"

namespace miser::model {

inline constexpr int kMaxLayers = 1 << 10;
inline constexpr int kMaxHeads = 1 << 10;
inline constexpr int kMaxHeadSize = 1 << 10;
inline constexpr int kMaxWidth = 1 << 16;
inline constexpr int kMaxInnerWidth = 1 << 20;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxContext = 1 << 24;  // positions are exact as floats

struct Yarn {
  double factor = 1;
  int original_context = 0;
  double fast_turns = 32;  // pairs that turn more often than this in the original context are left alone
  double slow_turns = 1;   // those that turn less often are slowed by the whole factor
  bool whole_pairs = true;
};

struct RopeConfig {
  std::vector<float> frequencies;  // as in compute::Rope
  float magnitude = 1;
  compute::Rope::Pairs pairs = compute::Rope::Pairs::halves;

  // What the frequencies were made from, but for Llama 3's scaling.
  double base = 0;
  double linear_factor = 1;
  std::optional<Yarn> yarn;
};

struct LayerConfig {
  int window = 0;  // as in api::PageGroup; all layers that have one have the same
};

// Whether a model has some tensors. GGUF metadata does not always say.
enum class Presence { no, yes, as_in_file };

inline Presence presence(bool present) { return present ? Presence::yes : Presence::no; }

// The shape of a decoder, whatever file it came from.
struct Config {
  std::string_view family;
  std::optional<int> vocabulary;  // rows of the embedding
  int width = 0;
  int inner_width = 0;  // of the feed-forward block
  int query_heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int context = 0;
  float norm_epsilon = 0;
  RopeConfig rope;
  std::vector<LayerConfig> layers;
  Presence qkv_bias = Presence::no;
  Presence attention_output_bias = Presence::no;
  bool head_norms = false;  // of queries and keys
  bool may_tie_head = false;
  std::vector<std::string> notes;

  int query_width() const { return query_heads * head_size; }
  int kv_width() const { return kv_heads * head_size; }
};

// The checkpoint's config.json or GGUF metadata.
Result<Fields> open_config(const weights::Checkpoint& checkpoint);

// Refuses, by name, an architecture or a feature that the decoder does not have.
Result<Config> read_config(const weights::Checkpoint& checkpoint, Fields& fields);

}  // namespace miser::model
