#include "engine/model/layer_parameters.h"

#include <algorithm>
#include <cmath>

namespace miser::model {
namespace {

using compute::WeightSource;

class LayerFinder {
 public:
  LayerFinder(const Config& config, const LayerConfig& layer, Naming naming, std::string prefix, Inventory& inventory)
      : config_(config),
        layer_(layer),
        width_(config.width),
        naming_(naming),
        prefix_(std::move(prefix)),
        inventory_(inventory) {}

  LayerParameters find() && {
    found_.attention_norm = norm(names::kAttentionNorm, width_);
    layer_.recurrent ? find_recurrence(*config_.recurrence) : find_attention();
    found_.feed_forward_norm = norm(names::feed_forward_norm(config_), width_);
    if (layer_.inner_width > 0) find_feed_forward();
    if (layer_.has_experts) find_mixture();
    if (config_.post_norms) {
      found_.attention_post_norm = norm(names::kAttentionPostNorm, width_);
      found_.feed_forward_post_norm = norm(names::kFeedForwardPostNorm, width_);
    }
    if (config_.layer_input_width > 0) {
      found_.input_gate = matrix(names::kInputGate, config_.layer_input_width, width_);
      found_.input_output = matrix(names::kInputOutput, width_, config_.layer_input_width);
      found_.input_post_norm = norm(names::kInputPostNorm, width_);
    }
    if (inventory_.wants(config_.layer_scales, whole(names::kLayerScale))) {
      for (const float scale : inventory_.vector(whole(names::kLayerScale), 1)) found_.scale = scale;
    }
    return std::move(found_);
  }

 private:
  std::string whole(Name name) const { return prefix_ + std::string(name.in(naming_)); }
  std::string weight(Name name) const { return whole(name) + ".weight"; }
  std::string bias(Name name) const { return whole(name) + ".bias"; }
  WeightSource matrix(Name name, int64_t rows, int64_t cols) { return inventory_.matrix(weight(name), rows, cols); }
  std::vector<float> norm(Name name, int size) { return find_norm(config_, weight(name), size, inventory_); }
  bool shares_an_expert() const { return layer_.has_experts && layer_.inner_width > 0 && !config_.post_norms; }

  void find_attention() {
    const int queries = config_.query_width(layer_);
    find_qkv({queries * (config_.gated_heads ? 2 : 1), layer_.kv_width(), layer_.kv_width()});
    if (config_.head_norms) found_.query_norm = norm(names::kQueryNorm, layer_.head_size);
    if (config_.head_norms && layer_.stores_kv()) found_.key_norm = norm(names::kKeyNorm, layer_.head_size);
    found_.attention_output = matrix(names::kAttentionOutput, width_, queries);
    if (inventory_.wants(config_.attention_output_bias, bias(names::kAttentionOutput))) {
      found_.attention_output_bias = inventory_.vector(bias(names::kAttentionOutput), width_);
    }
    if (layer_.stores_kv()) return;
    for (const Name unused : {names::kKey, names::kValue, names::kKeyNorm}) inventory_.pass_over(weight(unused));
  }

  void find_qkv(std::array<int, 3> rows) {
    if (inventory_.find(weight(names::kFusedQkv)) != nullptr && config_.qkv_bias != Presence::yes) {
      const WeightSource all = matrix(names::kFusedQkv, rows[0] + rows[1] + rows[2], width_);
      found_.qkv = {rows_of(all, 0, rows[0]), rows_of(all, rows[0], rows[1]), rows_of(all, rows[0] + rows[1], rows[2])};
      return;
    }
    constexpr std::array kRoles = {names::kQuery, names::kKey, names::kValue};
    for (size_t i = 0; i < kRoles.size() && rows[i] > 0; ++i) {
      const bool is_own = i < 2 || inventory_.wants(layer_.value_matrix, weight(kRoles[i]));
      found_.qkv[i] = is_own ? matrix(kRoles[i], rows[i], width_) : found_.qkv[1];
      if (!inventory_.wants(config_.qkv_bias, bias(names::kQuery))) continue;
      std::ranges::copy(inventory_.vector(bias(kRoles[i]), rows[i]), std::back_inserter(found_.qkv_bias));
    }
  }

  void find_recurrence(const compute::StateShape& shape) {
    RecurrentParameters& own = found_.recurrent;
    const int columns = shape.convolved_width();
    own.inputs = {
        matrix(names::kRecurrentQkv, columns, width_), matrix(names::kRecurrentZ, shape.value_width(), width_),
        matrix(names::kRecurrentB, shape.value_heads, width_), matrix(names::kRecurrentA, shape.value_heads, width_)};
    const std::vector<float> by_column = inventory_.values(weight(names::kConvolution), columns, shape.taps);
    for (size_t i = 0; i < by_column.size(); ++i)
      own.convolution.push_back(by_column[i % columns * shape.taps + i / columns]);
    own.rates = inventory_.vector(whole(names::kRates), shape.value_heads);
    if (naming_ == Naming::transformers) {
      for (float& rate : own.rates) rate = -std::exp(rate);
    }
    own.biases = inventory_.vector(whole(names::kRateBiases), shape.value_heads);
    own.norm = inventory_.vector(weight(names::kRecurrentNorm), shape.value_size);  // which never has an offset
    found_.attention_output = matrix(names::kRecurrentOutput, width_, shape.value_width());
  }

  void find_feed_forward() {
    const int inner = layer_.inner_width;
    const bool shared = shares_an_expert();
    if (config_.fused_gate_and_up) {
      const WeightSource both = matrix(names::kFusedGateAndUp, int64_t{2} * inner, width_);
      found_.gate = rows_of(both, 0, inner);
      found_.up = rows_of(both, inner, inner);
    } else {
      found_.gate = matrix(shared ? names::kSharedGate : names::kGate, inner, width_);
      found_.up = matrix(shared ? names::kSharedUp : names::kUp, inner, width_);
    }
    found_.down = matrix(shared ? names::kSharedDown : names::kDown, width_, inner);
  }

  void find_mixture() {
    MixtureParameters& own = found_.mixture;
    own.router = {matrix(names::router(config_), config_.experts.count, width_)};
    if (shares_an_expert()) own.router.push_back(matrix(names::kSharedRouter, 1, width_));
    const std::string section = config_.post_norms ? "experts." : "mlp.experts.";
    const bool apart = inventory_.find(prefix_ + section + "0.down_proj.weight") != nullptr;
    apart ? find_separate_experts(prefix_ + section) : find_stacked_experts(section);
    if (!config_.post_norms) return;
    own.router_norm = inventory_.vector(whole(names::kRouterNorm), width_);
    for (float& value : own.router_norm) value /= std::sqrt(static_cast<float>(width_));
    own.scales = inventory_.vector(whole(names::kExpertScales), config_.experts.count);
    own.norm = norm(names::kExpertsNorm, width_);
    own.post_norm = norm(names::kExpertsPostNorm, width_);
    own.dense_post_norm = norm(names::kDensePostNorm, width_);
  }

  void find_separate_experts(const std::string& prefix) {
    std::vector<compute::GatedSource>& experts = found_.mixture.experts;
    const int inner = config_.experts.inner_width;
    const auto types = [](const compute::GatedSource& each) {
      return std::array{each.gate.type, each.up.type, each.down.type};
    };
    for (int i = 0; i < config_.experts.count && inventory_.status().ok(); ++i) {
      const auto name = [&](std::string_view role) { return fmt::format("{}{}.{}.weight", prefix, i, role); };
      experts.push_back({inventory_.matrix(name("gate_proj"), inner, width_),
                         inventory_.matrix(name("up_proj"), inner, width_),
                         inventory_.matrix(name("down_proj"), width_, inner)});
      if (types(experts[i]) != types(experts[0]))
        inventory_.fail(invalid("{}{} has other types than the first expert", prefix, i));
    }
  }

  // Tensors of [expert][output][input], in which each gate may be followed by its up.
  void find_stacked_experts(const std::string& section) {
    const int64_t count = config_.experts.count;
    const int64_t inner = config_.experts.inner_width;
    const auto name = [&](const std::string& role) {
      return prefix_ + (naming_ == Naming::gguf ? "ffn_" + role + "_exps.weight" : section + role + "_proj");
    };
    const bool fused = inventory_.find(name("gate")) == nullptr;
    const int64_t stride = fused ? 2 * inner : inner;
    const WeightSource gates = inventory_.matrix(name(fused ? "gate_up" : "gate"), count * stride, width_);
    const WeightSource ups = fused ? gates : inventory_.matrix(name("up"), count * stride, width_);
    const WeightSource downs = inventory_.matrix(name("down"), count * width_, inner);
    for (int64_t i = 0; i < count && inventory_.status().ok(); ++i) {
      found_.mixture.experts.push_back({rows_of(gates, i * stride, inner),
                                        rows_of(ups, (i + 1) * stride - inner, inner),
                                        rows_of(downs, i * width_, width_)});
    }
  }

  const Config& config_;
  const LayerConfig& layer_;
  int width_;
  Naming naming_;
  std::string prefix_;
  Inventory& inventory_;
  LayerParameters found_;
};

}  // namespace

std::vector<WeightSource*> LayerParameters::matrices(Half half) {
  std::vector<WeightSource*> all;
  if (half == Half::attention) {
    all = {&qkv[0], &qkv[1], &qkv[2], &recurrent.inputs[0], &recurrent.inputs[1], &attention_output};
  } else {
    all = {&gate, &up, &down, &input_gate, &input_output};
    for (compute::GatedSource& expert : mixture.experts)
      all.insert(all.end(), {&expert.gate, &expert.up, &expert.down});
  }
  std::erase_if(all, [](const WeightSource* matrix) { return matrix->tensor.rows == 0; });
  return all;
}

std::vector<float> find_norm(const Config& config, const std::string& name, int size, Inventory& inventory) {
  std::vector<float> weight = inventory.vector(name, size);
  for (float& value : weight) value += config.norm_offset;
  return weight;
}

LayerParameters find_layer(const Config& config, const LayerConfig& layer, Naming naming, std::string prefix,
                           Inventory& inventory) {
  return LayerFinder(config, layer, naming, std::move(prefix), inventory).find();
}

}  // namespace miser::model
