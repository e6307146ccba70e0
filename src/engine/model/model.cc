#include "engine/model/model.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <set>

#include "core/base/machine.h"
#include "engine/model/draft/find.h"
#include "engine/model/family.h"
#include "engine/model/kv_budget.h"
#include "engine/model/network.h"
#include "engine/model/rope.h"

namespace miser::model {
namespace {

Status check_options(const Options& options) {
  const std::initializer_list<std::pair<std::string_view, int64_t>> counts = {
      {"context", options.context.value_or(1)},
      {"KV memory", options.kv_memory.value_or(1)},
      {"number of sequences", options.max_sequences},
      {"number of tokens in a step", options.step_tokens},
      {"number of outputs of a step", options.step_outputs},
      {"vocabulary", options.vocabulary.value_or(1)}};
  for (const auto& [name, count] : counts) {
    if (count < 1) return failure(ErrorKind::usage, "the {} must be at least 1, not {}", name, count);
  }
  return {};
}

Status check_context(int model_context, const Options& options) {
  const int asked = options.context.value_or(model_context);
  if (asked <= model_context) return {};
  return failure(ErrorKind::usage, "--ctx {} is more than the model's context of {} tokens", asked, model_context);
}

Status check_weights_fit(const Network& network, int64_t available) {
  int64_t bytes = 0;
  for (const Parameter* matrix : network.matrices()) bytes += running_bytes(*matrix);
  if (network.drafter) {
    for (const Parameter* matrix : network.drafter->matrices()) bytes += running_bytes(*matrix);
  }
  if (bytes <= available) return {};
  return invalid("the weights need {} MiB, but only {} MiB are available: use a smaller --quant, file or model",
                 mebibytes(bytes), available >> 20);
}

Result<int> count_tokens(const Network& network, const Options& options) {
  const auto rows = static_cast<int>(network.embedding().rows());
  const int tokens = options.vocabulary.value_or(rows);
  if (tokens - options.spare_tokens > rows)
    return invalid("the tokenizer has {} tokens, but the embedding has only {} rows", tokens, rows);
  return network.config.pooling ? rows : std::min(tokens, rows);  // the other rows are never sampled
}

std::vector<GroupCost> group_layers(std::span<const Needs> blocks, const compute::Backend& backend,
                                    compute::KvType kv) {
  std::vector<GroupCost> groups;
  for (const Needs& needs : blocks) {
    if (!needs.stores_kv()) continue;
    auto group = std::ranges::find(groups, needs.kv->window, &GroupCost::window);
    if (group == groups.end()) group = groups.insert(group, {needs.kv->window});
    group->page_bytes += backend.kv_page_bytes({needs.kv->heads, needs.kv->head_size, kv});
  }
  MISER_CHECK(groups.size() <= api::kMaxPageGroups);
  return groups;
}

compute::StateBytes recurrent_bytes(std::span<const Needs> blocks, const compute::Backend& backend) {
  compute::StateBytes total;
  for (const Needs& needs : blocks) {
    const compute::StateBytes own = needs.state ? backend.state_bytes(*needs.state) : compute::StateBytes();
    total.slot += own.slot;
    total.snapshot += own.snapshot;
  }
  return total;
}

// Pages are committed as they are first written, and by then other processes may have taken the memory. The cache
// leaves a quarter of what was free at the start, or this much.
constexpr int64_t kMostLeftFree = int64_t{2} << 30;

std::function<int64_t()> spare_page_counter(const std::vector<GroupCost>& groups, int64_t available) {
  int64_t page_bytes = 0;
  for (const GroupCost& group : groups) page_bytes += group.page_bytes;
  return [page_bytes = std::max<int64_t>(page_bytes, 1), left_free = std::min(available / 4, kMostLeftFree)] {
    return (base::available_memory() - left_free) / page_bytes;
  };
}

constexpr double kMaxTemperature = 100;
constexpr double kMinPenalty = 0.01;
constexpr double kMaxPenalty = 100;

api::Sampling read_sampling(Fields fields, std::string_view temperature_key, std::string_view penalty_key) {
  api::Sampling sampling;
  const auto read = [&](std::string_view key, double low, double high, float& value) {
    value = static_cast<float>(fields.number(key, low, high, value));
  };
  read(temperature_key, 0, kMaxTemperature, sampling.temperature);
  read("top_p", 0, 1, sampling.top_p);
  read("min_p", 0, 1, sampling.min_p);
  read(penalty_key, kMinPenalty, kMaxPenalty, sampling.repetition_penalty);
  sampling.top_k = std::max(0, fields.integer("top_k", -1, std::numeric_limits<int>::max(), 0));
  if (!fields.flag("do_sample", true)) sampling.temperature = 0;
  return sampling;
}

}  // namespace

Result<std::unique_ptr<Model>> Model::load(const weights::Checkpoint& checkpoint,
                                           std::unique_ptr<compute::Backend> backend, const Options& options) {
  MISER_TRY(check_options(options));
  std::unique_ptr<Model> model(new Model(std::move(backend)));
  MISER_TRY(model->build(checkpoint, options));
  return model;
}

Status Model::build(const weights::Checkpoint& checkpoint, Options options) {
  // Whatever can be refused is refused before the weights are read.
  MISER_ASSIGN(Fields fields, open_config(checkpoint));
  MISER_ASSIGN(const std::unique_ptr<Family> family, read_family(checkpoint, fields));
  MISER_TRY(refuse_assistant(*family, checkpoint.path()));
  Config& config = family->config;
  if (config.pooling) {
    if (options.context) options.context = std::min(*options.context, config.context);
    options.step_outputs = options.max_sequences;
  }
  MISER_TRY(check_context(config.context, options));
  settle_long_rope(options.context, config);
  MISER_ASSIGN(const weights::TensorSet tensors, checkpoint.tensors());
  Result<Network> network = find_network(*family, tensors, checkpoint.gguf() != nullptr);
  if (!network.ok()) return network.error().within(checkpoint.path());
  const Result<int> vocabulary = count_tokens(*network, options);
  if (!vocabulary.ok()) return vocabulary.error().within(checkpoint.path());
  if (config.pooling) {
    description_.head = {
        .dimensions = config.labels.empty() ? std::min(config.width, config.pooling->most_dimensions) : 0,
        .labels = config.labels,
        .independent = config.independent_labels,
        .cuts_start = config.cuts_start};
  } else {
    MISER_TRY(read_generation(checkpoint, fields, *vocabulary, description_));
  }
  weights::TensorSet assistant_tensors;
  if (options.assistant != nullptr) {
    MISER_ASSIGN(assistant_tensors, options.assistant->tensors());
    MISER_TRY(find_assistant(*options.assistant, assistant_tensors, *family, *network));
  } else if (options.draft_layers && !config.pooling) {
    find_draft_layer(*family, tensors, checkpoint.gguf() != nullptr, *network);
  }
  choose_types(options.quant, *network);
  if (network->drafter) {
    choose_types(options.quant, *network->drafter);
    network->notes.push_back(fmt::format("it drafts with {} ({} weights)",
                                         options.assistant != nullptr ? "the assistant" : "its MTP layer",
                                         list_types(network->drafter->matrices())));
  }
  MISER_TRY(check_weights_fit(*network, backend().available_memory()));

  const compute::KvType kv = options.kv.value_or(backend().default_kv());
  description_.family = config.family;
  description_.numerics =
      fmt::format("{} weights, {} KV, {}", list_types(network->matrices()), compute::name_of(kv), backend().name());
  description_.parameters = network->parameter_count;
  std::ranges::copy(network->notes, std::back_inserter(description_.notes));
  MISER_TRY(load_blocks(*std::move(network)));

  api::ExecutorLimits limits = {
      .vocabulary = *vocabulary, .context = config.context, .step_tokens = options.step_tokens};
  if (config.moe.experts > 0) limits.expert_share = static_cast<double>(config.moe.active) / config.moe.experts;
  if (needs_whole_sequences()) {
    limits.context = options.context.value_or(config.context);
    limits.step_tokens = std::max(limits.step_tokens, limits.context);
  } else {
    MISER_TRY(budget_pages(options, kv, limits));
  }
  limits.step_outputs = std::min(options.step_outputs, limits.step_tokens);
  return allocate(std::move(limits), kv);
}

Status Model::budget_pages(const Options& options, compute::KvType kv, api::ExecutorLimits& limits) {
  const std::vector<GroupCost> groups = group_layers(needs(), backend(), kv);
  const int64_t available = backend().available_memory();
  // A back end that commits its cache at once leaves nothing for other processes to take later.
  const bool is_lazy = backend().commits_lazily();
  MISER_ASSIGN(const KvBudget budget, budget_kv(groups, recurrent_bytes(needs(), backend()), limits.context, options,
                                                available, is_lazy ? base::unclaimed_memory() : available));
  if (is_lazy) kv_promise_.emplace(budget.bytes);
  if (is_lazy && !options.kv_memory) limits.spare_pages = spare_page_counter(groups, available);
  limits.context = budget.context;
  limits.page_groups = budget.groups;
  limits.states = budget.states;
  limits.snapshots = budget.snapshots;

  for (const GroupCost& group : groups) description_.kv_bytes_per_position += group.page_bytes / api::kPageTokens;
  description_.kv_bytes = budget.bytes;
  std::ranges::copy(budget.notes, std::back_inserter(description_.notes));
  return {};
}

Status read_generation(const weights::Checkpoint& checkpoint, Fields& config, int vocabulary,
                       Description& description) {
  GenerationConfig& generation = description.generation;
  std::set<int64_t> stops;
  const auto add_stops = [&](Fields fields, std::string_view key) {
    for (const int64_t token : fields.integers(key)) stops.insert(token);
  };
  const auto suppress = [&](Fields fields) {
    const std::vector<int64_t> listed = fields.integers("suppress_tokens");
    for (const int64_t token : std::set(listed.begin(), listed.end())) {
      if (token >= 0 && token < vocabulary) generation.sampling.banned.push_back(static_cast<api::TokenId>(token));
    }
  };
  if (checkpoint.gguf()) {
    generation.sampling = read_sampling(config.section("general.sampling"), "temp", "penalty_repeat");
    for (const std::string_view key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
      add_stops(config.section("tokenizer.ggml"), key);
    }
    suppress(config.section("tokenizer.ggml"));
  } else {
    add_stops(config, "eos_token_id");
    add_stops(config.section("text_config"), "eos_token_id");
  }
  if (const std::string path = checkpoint.file("generation_config.json"); !path.empty()) {
    MISER_ASSIGN(const Fields json, Fields::from_json_file(path));
    generation.sampling = read_sampling(json, "temperature", "repetition_penalty");
    add_stops(json, "eos_token_id");
    suppress(json);
    MISER_TRY(json.status());
  }
  for (const int64_t token : stops) {
    if (token >= 0 && token < vocabulary) {
      generation.stop_tokens.push_back(static_cast<api::TokenId>(token));
    } else {
      description.notes.push_back(fmt::format("stop token {} is not among the {} tokens", token, vocabulary));
    }
  }
  return config.status();
}

}  // namespace miser::model
