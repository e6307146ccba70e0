#pragma once

#include <functional>
#include <optional>

#include "core/base/json.h"
#include "engine/model/model.h"
#include "loop/shrink/workshop.h"

// How well a model predicts text, and how far its predictions are from another's.
namespace miser::shrink {

// The logits after `count` tokens of a sample, from position `first` on. Calls go through each sample in order.
using Logits = std::function<Matrix(size_t sample, int first, int count)>;

// `model` and `samples` must outlive it. The model's context holds each sample.
Logits logits_of(model::Model& model, const Samples& samples);

// Its 95% interval takes samples, not tokens, as independent. One sample gives none.
struct Mean {
  double value = 0;
  std::optional<double> low;
  std::optional<double> high;
};

struct Divergence {
  Mean kl;  // nats for each token
  double kl_p99 = 0;
  Mean same_top;  // the share of positions where both find the same token most likely
  Mean reference_perplexity;
};

struct Quality {
  int64_t tokens = 0;  // that were predicted: all but the first of each sample
  Mean perplexity;
  std::optional<Divergence> divergence;
};

// `reference` may be empty. Each sample has two tokens or more.
Result<Quality> measure_quality(const Samples& samples, const Logits& model, const Logits& reference,
                                const Workshop& workshop);

Json to_json(const Quality& quality);

}  // namespace miser::shrink
