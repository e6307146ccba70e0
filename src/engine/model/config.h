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
inline constexpr int kMaxExperts = 1 << 10;
inline constexpr int kMaxTaps = 16;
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

// Divisors of the frequencies, chosen by the context. A GGUF file has them as tensors instead.
struct LongRope {
  int short_context = 0;
  std::vector<float> short_divisors;
  std::vector<float> long_divisors;
};

struct RopeConfig {
  std::vector<float> frequencies;  // as in compute::Rope
  float magnitude = 1;
  std::optional<LongRope> long_rope;

  // What the frequencies were made from, but for Llama 3's scaling.
  double base = 0;
  double linear_factor = 1;
  std::optional<Yarn> yarn;
};

// Whether a model has some tensors. GGUF metadata does not always say.
enum class Presence { no, yes, as_in_file };

inline Presence presence(bool present) { return present ? Presence::yes : Presence::no; }

enum class Rotation { global, local, none };

struct LayerConfig {
  bool recurrent = false;  // in place of attention
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;  // as in api::PageGroup; all layers that have one have the same
  Rotation rotation = Rotation::global;
  std::optional<int> kv_source;           // the earlier layer whose keys and values it attends to
  Presence value_matrix = Presence::yes;  // without one, the keys' serves for both
  int inner_width = 0;                    // of the feed-forward block that every token passes, if there is one
  bool has_experts = false;

  bool stores_kv() const { return !recurrent && !kv_source; }
  int kv_width() const { return stores_kv() ? kv_heads * head_size : 0; }
};

struct ExpertsConfig {
  int count = 0;
  int active = 0;
  int inner_width = 0;
  bool renormalizes = true;
};

// The shape of a decoder, whatever file it came from.
struct Config {
  std::string_view family;
  std::optional<int> vocabulary;  // rows of the embedding
  int width = 0;
  int context = 0;
  float norm_epsilon = 0;
  compute::Activation activation = compute::Activation::silu;
  std::vector<LayerConfig> layers;

  int query_heads = 0;
  std::optional<float> score_scale;  // else one over the root of the head size
  RopeConfig rope;
  RopeConfig local_rope;
  compute::Rope::Pairs pairs = compute::Rope::Pairs::halves;
  Presence qkv_bias = Presence::no;
  Presence attention_output_bias = Presence::no;
  bool head_norms = false;   // of queries and keys
  bool value_norms = false;  // without weights
  bool gated_heads = false;  // each query head is followed by a gate for its result

  ExpertsConfig experts;
  std::optional<compute::StateShape> recurrence;

  float embedding_scale = 1;
  bool post_norms = false;               // each half's result is normalised before it joins the residual
  int layer_input_width = 0;             // of a token's own input to each layer, if it has one
  Presence layer_scales = Presence::no;  // of the residual
  float logit_cap = 0;
  bool may_tie_head = false;

  // How the file differs from the model.
  float norm_offset = 0;  // that its norms' weights lack
  bool fused_gate_and_up = false;
  bool multimodal = false;
  int drafter_layers = 0;  // after the model's own

  std::vector<std::string> notes;

  int query_width(const LayerConfig& layer) const { return query_heads * layer.head_size; }
};

// The checkpoint's config.json or GGUF metadata.
Result<Fields> open_config(const weights::Checkpoint& checkpoint);

// Refuses, by name, an architecture or a feature that the decoder does not have.
Result<Config> read_config(const weights::Checkpoint& checkpoint, Fields& fields);

}  // namespace miser::model
