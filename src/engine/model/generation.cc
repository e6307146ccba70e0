#include "engine/model/generation.h"

#include <algorithm>
#include <limits>
#include <set>

namespace miser::model {
namespace {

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

Status read_generation(const weights::Checkpoint& checkpoint, Fields& config, int vocabulary,
                       Description& description) {
  Generation& generation = description.generation;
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
