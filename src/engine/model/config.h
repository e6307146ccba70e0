#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"
#include "engine/compute/backend.h"
#include "engine/model/fields.h"

// The hyperparameters that families have in common, and the keys under which files keep them.
namespace miser::model {

inline constexpr int kAnyCount = std::numeric_limits<int>::max();
inline constexpr int kMaxLayers = 1 << 10;
inline constexpr int kMaxHeads = 1 << 10;
inline constexpr int kMaxHeadSize = 1 << 10;
inline constexpr int kMaxExperts = 1 << 10;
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

// Which of the config's RoPEs a layer uses.
enum class Rotation { global, local, none };

struct LayerConfig {
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;  // as in api::PageGroup; all layers that have one have the same
  Rotation rotation = Rotation::global;
  std::optional<int> kv_source;  // the earlier layer whose keys and values it attends to
  int inner_width = 0;           // of the MLP that every token passes
};

struct MoeConfig {
  int experts = 0;
  int active = 0;
  int inner_width = 0;
};

// How a sequence's hidden states become one vector.
struct Pooling {
  enum class Mode { first, last, mean, max };

  Mode mode = Mode::first;
  bool normalizes = false;          // to a length of 1
  int most_dimensions = kMaxWidth;  // the others are dropped after that

  // Only the last token's row can do without the rest, since under causal attention it has seen them all.
  bool needs_all_rows() const { return mode != Mode::last; }
};

// What only one family has is kept in that family's class.
struct Config {
  std::string_view family;
  std::optional<int> vocabulary;  // rows of the embedding
  int width = 0;
  int context = 0;
  float norm_epsilon = 0;
  compute::Activation activation = compute::Activation::silu;
  std::vector<LayerConfig> layers;

  int query_heads = 0;
  RopeConfig rope;
  RopeConfig local_rope;
  compute::Rope::Pairs pairs = compute::Rope::Pairs::halves;
  Presence qkv_bias = Presence::no;
  Presence attention_output_bias = Presence::no;
  MoeConfig moe;

  bool may_tie_head = false;
  std::optional<Pooling> pooling;   // in place of generating
  std::vector<std::string> labels;  // of a classifier, which scores the pooled vector
  bool independent_labels = false;  // each has a probability of its own
  bool cuts_start = false;          // of an input that is too long

  // How the file differs from the model.
  float norm_offset = 0;  // that its norms' weights lack
  bool multimodal = false;
  int draft_layers = 0;  // for multi-token prediction, after the model's own

  std::vector<std::string> notes;

  int query_width(const LayerConfig& layer) const { return query_heads * layer.head_size; }
  int window() const;  // of the layers that have one, or 0
};

// What a family's config.json means by leaving a key out, where families differ.
struct JsonDefaults {
  int context = 0;
  std::optional<int> head_size;    // else width / query heads
  std::optional<int> query_heads;  // else it must be there, as must the next two
  std::optional<int> vocabulary;
  std::optional<int> inner_width;
  std::optional<int> kv_heads;  // else the query heads
  double norm_epsilon = 1e-6;
  bool tied = false;
  bool has_experts = false;  // else keys for them are refused
};

struct GgufTraits {
  bool has_experts = false;
  bool sizes_by_layer = false;  // KV heads and inner widths may be lists
  bool only_drafts = false;     // nextn_predict_layers counts the model's own layers
};

// Collects the keys that a family writes under its GGUF architecture's name, and the tensors that stand in for keys.
struct GgufKeys {
  std::string_view architecture;
  weights::GgufMetadata& metadata;
  std::vector<std::pair<std::string, std::vector<float>>> tensors;

  std::string key(std::string_view name) const;
  void count(std::string_view name, int64_t value) const { metadata.set_count(key(name), value); }
  void number(std::string_view name, double value) const { metadata.set_number(key(name), value); }
  void flags(std::string_view name, const std::vector<bool>& values) const { metadata.set_flags(key(name), values); }
};

// The keys that all decoders share, but for RoPE's. The activation must be the config's.
void read_shared_json(Fields& json, const JsonDefaults& defaults, Config& config);
void read_shared_gguf(Fields& gguf, const GgufTraits& traits, Config& config);
void write_shared_gguf(const Config& config, GgufKeys& gguf);

int read_head_size(Fields& fields, std::string_view key, std::optional<int> absent);
void check_kv_heads(Fields& fields, std::string_view key, int kv_heads, const Config& config);
void refuse_if_true(Fields& json, std::string_view key);
// attention_bias, which gives all four of attention's matrices a bias.
void read_attention_bias(Fields& json, Config& config);
// A cap on logits or attention scores; 0 for none.
float read_soft_cap(Fields& fields, std::string_view key, float absent = 0);

// The two formats' names for the number of experts, of active ones, and for their inner width.
struct MoeKeys {
  std::string_view experts, active, inner_width;
};
inline constexpr MoeKeys kGgufMoeKeys = {"expert_count", "expert_used_count", "expert_feed_forward_length"};
MoeConfig read_moe(Fields& fields, const MoeKeys& keys);
MoeKeys qwen_moe_keys(const Fields& json);

// True for every layer but each `period`-th.
std::vector<bool> all_but_each(int period, const Config& config);
// The period that gives this pattern, if one does.
std::optional<int> period_of(const std::vector<bool>& pattern, const Config& config);
// For each layer, whether layer_types calls it `kind` rather than full_attention. Without that key, by the period.
std::vector<bool> read_layer_types(Fields& json, std::string_view kind, int period, const Config& config);
// Likewise from a key that holds such a list, or the period.
std::vector<bool> read_layer_pattern(Fields& gguf, std::string_view key, int period, const Config& config);

// Qwen's keys for sliding windows on some of the layers.
void read_layer_windows_json(Fields& json, Config& config);
void read_layer_windows_gguf(Fields& gguf, Config& config);

// config.json's sliding_window: 0 if it is null.
int read_window(Fields& json, int absent = 4096);
void slide_all(int window, Config& config);
// Gives the layers of the pattern a sliding window, and that RoPE.
void slide_some(const std::vector<bool>& pattern, int window, Rotation rotation, Config& config);

}  // namespace miser::model
