#pragma once

#include <limits>
#include <string_view>

#include "engine/model/config.h"
#include "engine/model/fields.h"

namespace miser::model {

inline constexpr int kAnyCount = std::numeric_limits<int>::max();
inline constexpr int kSmolLm3Period = 4;  // of its layers without RoPE, for which GGUF has no key

// How one family's files configure the decoder. Each is defined in families/ and listed in config.cc.
struct Family {
  std::string_view model_type;
  void (*from_json)(Fields& json, Config& config) = nullptr;
  std::string_view gguf_architecture;  // which may be another family's too
  // Gets the keys under the architecture's name. Null if another family reads them.
  void (*from_gguf)(Fields& gguf, Config& config) = nullptr;
  compute::Rope::Pairs gguf_pairs = compute::Rope::Pairs::halves;  // converters may reorder the rows of Q and K
  std::string_view multimodal_type;                                // of a config that has this one as its text_config
};

extern const Family kGemma3;
extern const Family kGemma4;
extern const Family kGemma4Unified;
extern const Family kLlama;
extern const Family kMistral;
extern const Family kPhi3;
extern const Family kQwen2;
extern const Family kQwen3;
extern const Family kQwen3Moe;
extern const Family kQwen35;
extern const Family kQwen35Moe;
extern const Family kSmolLm3;

const Family& family_of(const Config& config);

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
};

// The keys that all families share, but for RoPE's. The activation must be the config's.
void read_shared_json(Fields& json, const JsonDefaults& defaults, Config& config);
void read_shared_gguf(Fields& gguf, const GgufTraits& traits, Config& config);

int read_head_size(Fields& fields, std::string_view key, std::optional<int> absent);
void check_kv_heads(Fields& fields, std::string_view key, int kv_heads, const Config& config);
void refuse_if_true(Fields& json, std::string_view key);

// The two formats' names for the number of experts, of active ones, and for their inner width.
struct ExpertKeys {
  std::string_view count, active, inner_width;
};
inline constexpr ExpertKeys kGgufExpertKeys = {"expert_count", "expert_used_count", "expert_feed_forward_length"};
void read_experts(Fields& fields, const ExpertKeys& keys, Config& config);  // for every layer
ExpertKeys qwen_expert_keys(const Fields& json);

// For each layer, whether layer_types calls it `kind` rather than full_attention.
// Without that key, all are of the kind but each `period`-th.
std::vector<bool> read_layer_types(Fields& json, std::string_view kind, int period, const Config& config);
// Likewise from a key that holds such a list, or the period.
std::vector<bool> read_layer_pattern(Fields& gguf, std::string_view key, int period, const Config& config);

// Qwen's keys for sliding windows on some of the layers.
void read_layer_windows_json(Fields& json, Config& config);
void read_layer_windows_gguf(Fields& gguf, Config& config);

// config.json's sliding_window: 0 if it is null.
int read_window(Fields& json, int absent = 4096);
void slide_all(int window, Config& config);

// What Gemma 3 and 4 share. The `local` layers slide, and have a RoPE of their own.
void configure_gemma(Fields& fields, const std::vector<bool>& local, int window, Config& config);

}  // namespace miser::model
