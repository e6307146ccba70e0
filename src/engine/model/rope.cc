#include "engine/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

// Frequencies are rounded to float where transformers rounds them, since a far position multiplies any difference.
namespace miser::model {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kDefaultBase = 10000;
constexpr double kMinBase = 2;
constexpr double kMaxBase = 1e15;
constexpr double kMinFactor = 1e-3;
constexpr double kMaxFactor = 1e6;

double read_factor(Fields& fields, std::string_view key, std::optional<double> absent = {}) {
  return fields.number(key, kMinFactor, kMaxFactor, absent);
}

// Positions per radian.
float period(double base, int pair, int head_size) {
  return std::pow(static_cast<float>(base), static_cast<float>(2 * pair) / static_cast<float>(head_size));
}

void use_linear(double base, double factor, Config& config) {
  config.rope.base = base;
  config.rope.linear_factor = factor;
  for (int pair = 0; pair < config.head_size / 2; ++pair) {
    config.rope.frequencies.push_back(1 / period(base, pair, config.head_size) / static_cast<float>(factor));
  }
}

// Slows the pairs that turn fewer than `low` times in the original context, and blends up to `high` turns.
void use_llama3(Fields& rope, double base, int original_context, Config& config) {
  const auto factor = static_cast<float>(read_factor(rope, "factor"));
  const auto low = static_cast<float>(read_factor(rope, "low_freq_factor"));
  const auto high = static_cast<float>(read_factor(rope, "high_freq_factor"));
  if (high < low) rope.refuse("high_freq_factor", fmt::format("must be at least {}, not {}", low, high));
  use_linear(base, 1, config);
  for (float& frequency : config.rope.frequencies) {
    const float turns = static_cast<float>(original_context) / (static_cast<float>(kTurn) / frequency);
    if (turns >= high) continue;
    const float kept = turns <= low ? 0 : (turns - low) / (high - low);
    frequency = (1 - kept) * frequency / factor + kept * frequency;
  }
}

double yarn_magnitude(double factor, double weight = 1) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

void use_yarn(double base, const Yarn& yarn, Config& config) {
  config.rope.base = base;
  config.rope.yarn = yarn;
  const auto pair_with = [&](double turns) {
    return config.head_size * std::log(yarn.original_context / (turns * kTurn)) / (2 * std::log(base));
  };
  const double fast = pair_with(yarn.fast_turns);
  const double slow = pair_with(yarn.slow_turns);
  const double first = std::max(yarn.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.whole_pairs ? std::ceil(slow) : slow, config.head_size - 1.0);
  const auto ramp = static_cast<float>(first == last ? 0.001 : last - first);
  for (int pair = 0; pair < config.head_size / 2; ++pair) {
    const float kept = 1 - std::clamp((static_cast<float>(pair) - static_cast<float>(first)) / ramp, 0.0F, 1.0F);
    const float own = period(base, pair, config.head_size);
    config.rope.frequencies.push_back(1 / (static_cast<float>(yarn.factor) * own) * (1 - kept) + 1 / own * kept);
  }
  // Model cards have users add YaRN to a config without raising its context.
  const double stretched = std::min<double>(yarn.factor * yarn.original_context, kMaxContext);
  config.context = std::max(config.context, static_cast<int>(stretched));
}

void read_yarn_json(Fields& rope, double base, int original_context, Config& config) {
  const Yarn yarn = {read_factor(rope, "factor", static_cast<double>(config.context) / original_context),
                     original_context, read_factor(rope, "beta_fast", Yarn().fast_turns),
                     read_factor(rope, "beta_slow", Yarn().slow_turns), rope.flag("truncate", true)};
  const double above = rope.number("mscale", 0, kMaxFactor, 0);
  const double below = rope.number("mscale_all_dim", 0, kMaxFactor, 0);
  const double magnitude = above > 0 && below > 0
                               ? yarn_magnitude(yarn.factor, above) / yarn_magnitude(yarn.factor, below)
                               : yarn_magnitude(yarn.factor);
  config.rope.magnitude = static_cast<float>(read_factor(rope, "attention_factor", magnitude));
  use_yarn(base, yarn, config);
}

void read_yarn_gguf(Fields& scaling, double base, double factor, Config& config) {
  if (scaling.number("yarn_log_multiplier", 0, kMaxFactor, 0) != 0) {
    scaling.refuse("yarn_log_multiplier", "is not supported, other than 0");
  }
  if (std::abs(scaling.number("yarn_ext_factor", -1, kMaxFactor, 1)) != 1) {  // -1 asks for the default
    scaling.refuse("yarn_ext_factor", "is not supported, other than 1");
  }
  config.rope.magnitude *= static_cast<float>(read_factor(scaling, "yarn_attn_factor", yarn_magnitude(factor)));
  use_yarn(base,
           {factor, scaling.integer("original_context_length", 1, kMaxContext, config.context),
            read_factor(scaling, "yarn_beta_fast", Yarn().fast_turns),
            read_factor(scaling, "yarn_beta_slow", Yarn().slow_turns)},
           config);
}

void refuse_type(Fields& fields, std::string_view key, std::string_view supported) {
  fields.refuse(key, fmt::format("{} is not a supported RoPE scaling; supported: {}",
                                 weights::in_quotes(fields.text(key)), supported));
}

}  // namespace

void read_rope_json(Fields& json, Config& config) {
  // transformers 4 wrote rope_scaling and rope_theta, and transformers 5 writes rope_parameters. It reads both.
  Fields rope = json.section(json.section("rope_scaling").is_empty() ? "rope_parameters" : "rope_scaling");
  for (const std::string_view kind : {"full_attention", "sliding_attention"}) {
    if (rope.has(kind)) rope.refuse(kind, "is not supported: all layers share one RoPE");
  }
  Fields& partial = rope.has("partial_rotary_factor") ? rope : json;
  if (const double share = partial.number("partial_rotary_factor", 0, 1, 1); share != 1) {
    partial.refuse("partial_rotary_factor", fmt::format("is {}, but only 1 is supported", share));
  }
  const double base = (rope.has("rope_theta") ? rope : json).number("rope_theta", kMinBase, kMaxBase, kDefaultBase);
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  const int original_context = (json.has(kOriginal) ? json : rope).integer(kOriginal, 1, kMaxContext, config.context);

  const std::string_view type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type == "llama3") return use_llama3(rope, base, original_context, config);
  if (type == "yarn") return read_yarn_json(rope, base, original_context, config);
  if (type == "dynamic") {
    // Past it the frequencies would change with a sequence's length, and every stored key with them.
    config.notes.push_back(
        fmt::format("dynamic RoPE scaling runs only up to its original context, {} tokens", config.context));
  } else if (type != "default" && type != "linear") {
    refuse_type(rope, type_key, "default, linear, dynamic, llama3, yarn");
  }
  use_linear(base, type == "linear" ? read_factor(rope, "factor") : 1, config);
}

void read_rope_gguf(Fields& gguf, Config& config) {
  const double base = gguf.number("rope.freq_base", kMinBase, kMaxBase, kDefaultBase);
  Fields scaling = gguf.section("rope.scaling");
  // Older files have only rope.scale_linear. A factor of 0 means none.
  const double stated = scaling.number("factor", 0, kMaxFactor, read_factor(gguf, "rope.scale_linear", 1));
  const double factor = stated == 0 ? 1 : stated;
  config.rope.magnitude = static_cast<float>(read_factor(scaling, "attn_factor", 1));
  const std::string type = scaling.text("type", "linear");
  if (type == "yarn") return read_yarn_gguf(scaling, base, factor, config);
  if (type != "none" && type != "linear") refuse_type(scaling, "type", "none, linear, yarn");
  use_linear(base, type == "linear" ? factor : 1, config);
}

Result<std::vector<float>> write_rope_gguf(const Config& config, std::string_view architecture,
                                           weights::GgufMetadata& out) {
  const auto key = [&](std::string_view name) { return fmt::format("{}.rope.{}", architecture, name); };
  const RopeConfig& rope = config.rope;
  out.set_count(key("dimension_count"), config.head_size);
  out.set_number(key("freq_base"), rope.base);
  if (const std::optional<Yarn>& yarn = rope.yarn) {
    if (!yarn->whole_pairs) return invalid("GGUF has no key for YaRN with truncate set to false");
    out.set_text(key("scaling.type"), "yarn");
    out.set_number(key("scaling.factor"), yarn->factor);
    out.set_count(key("scaling.original_context_length"), yarn->original_context);
    out.set_number(key("scaling.yarn_beta_fast"), yarn->fast_turns);
    out.set_number(key("scaling.yarn_beta_slow"), yarn->slow_turns);
    out.set_number(key("scaling.attn_factor"), rope.magnitude / yarn_magnitude(yarn->factor));
    return std::vector<float>();
  }
  if (rope.linear_factor != 1) {
    out.set_text(key("scaling.type"), "linear");
    out.set_number(key("scaling.factor"), rope.linear_factor);
  }
  Config plain = {.head_size = config.head_size};
  use_linear(rope.base, rope.linear_factor, plain);
  std::vector<float> divisors = plain.rope.frequencies;
  if (divisors == rope.frequencies) return std::vector<float>();
  if (architecture != "llama") return invalid("GGUF has llama3 RoPE scaling only for llama, not for {}", architecture);
  std::ranges::transform(divisors, rope.frequencies, divisors.begin(), std::divides());
  return divisors;
}

}  // namespace miser::model
