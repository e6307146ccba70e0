#include "engine/model/draft/blocks.h"

#include <algorithm>

namespace miser::model {
namespace {

class DraftInput final : public Cloneable<DraftInput> {
 public:
  DraftInput(const Scope& scope, const DraftInputSpec& spec)
      : half_(spec.model_width),
        embedding_norm_(scope.norm(spec.embedding_norm, half_)),
        state_norm_(scope.norm(spec.state_norm, half_)),
        projection_(scope.matrix(spec.projection.weight(), scope.config().width, int64_t{2} * half_)) {}

  Needs needs() const override { return {.projected = 2 * half_}; }

  void run(const Step& step) const override {
    const compute::Buffer joined = step.buffers.projected.first(2 * half_);
    const compute::Buffer embedded = joined.first(half_);
    const compute::Buffer states = joined.columns(half_, half_);
    if (embedding_norm_.as_norm) step.backend.rms_norm(embedded, *embedding_norm_.as_norm, embedded);
    if (state_norm_.as_norm) step.backend.rms_norm(states, *state_norm_.as_norm, states);
    step.backend.linear(joined, projection_.as_matrix, std::nullopt, step.buffers.residual);
  }

 private:
  std::vector<Parameter*> list_parameters() override { return {&embedding_norm_, &state_norm_, &projection_}; }

  int half_;
  Parameter embedding_norm_;
  Parameter state_norm_;
  Parameter projection_;
};

class DraftHead final : public Cloneable<DraftHead, Head> {
 public:
  DraftHead(const Scope& scope, const DraftHeadSpec& spec)
      : rows_(scope.config().vocabulary.value()),
        state_width_(spec.state_projection ? spec.model_width : 0),
        clusters_(spec.clusters),
        clustered_{.active = spec.active_clusters},
        norm_(scope.norm(spec.norm, scope.config().width)) {
    const int width = scope.config().width;
    if (spec.output) output_ = scope.matrix(spec.output, rows_, width);
    if (state_width_ > 0) state_projection_ = scope.matrix(spec.state_projection.weight(), state_width_, width);
    if (clusters_ == 0) return;
    centroids_ = scope.matrix(spec.centroids.weight(), clusters_, width, Parameter::Kind::unquantized);
    token_order_ = scope.vector(spec.token_order, rows_);
    if (rows_ % clusters_ != 0) scope.fail(invalid("{} tokens do not divide into {} clusters", rows_, clusters_));
    const auto is_token = [&](float token) { return token >= 0 && token < static_cast<float>(rows_); };
    if (!std::ranges::all_of(token_order_.to_floats(), is_token))
      scope.fail(invalid("tensor {} must hold tokens from 0 to {}", token_order_.name(), rows_ - 1));
  }

  Needs needs() const override {
    Needs own = {.branch = state_width_, .scores = clusters_};
    if (clusters_ > 0) own.ops.push_back(compute::OptionalOp::clustered_head);
    return own;
  }

  Status load(Loader& loader) override {
    MISER_TRY(loader.load({&norm_, &state_projection_, &centroids_, &token_order_}));
    if (clusters_ > 0) return load_clusters(loader.backend);
    if (!output_) output_.as_matrix = loader.embedding.value();
    return loader.load({&output_});
  }

  Status allocate(compute::Backend& backend, api::ExecutorLimits& limits) override {
    vocabulary_ = limits.vocabulary;
    MISER_ASSIGN(logits_, backend.create_buffer(limits.step_outputs, rows_));
    if (clusters_ == 0) return {};
    MISER_ASSIGN(sorted_logits_, backend.create_buffer(limits.step_outputs, rows_));
    return {};
  }

  void run(const Step& step) const override {
    compute::Backend& backend = step.backend;
    const compute::Buffer normed = step.buffers.normed;
    backend.rms_norm(step.buffers.residual, *norm_.as_norm, normed);
    if (state_width_ > 0)
      backend.linear(normed, state_projection_.as_matrix, std::nullopt, hidden_states(step.buffers));
    if (clusters_ > 0) {
      const compute::Buffer scores = step.buffers.scores.first(clusters_);
      backend.linear(normed, centroids_.as_matrix, std::nullopt, scores);
      backend.clustered_head(normed, scores, clustered_, sorted_logits_, logits_);
    } else {
      backend.linear(normed, output_.as_matrix, std::nullopt, logits_);
    }
    backend.sample(logits_, vocabulary_, 0);
  }

  compute::Buffer hidden_states(const Buffers& buffers) const override {
    return state_width_ > 0 ? buffers.branch.first(state_width_) : buffers.normed;
  }
  compute::Buffer logits() const override { return logits_; }
  Parameter* output_matrix() override { return output_ ? &output_ : nullptr; }

 private:
  std::vector<Parameter*> list_parameters() override {
    return {&norm_, &output_, &state_projection_, &centroids_, &token_order_};
  }

  // The rows are sorted by cluster, so that each cluster is read in one piece.
  Status load_clusters(compute::Backend& backend) {
    const weights::Tensor stored = output_.parts.front();
    std::vector<std::byte> bytes;
    bytes.reserve(stored.bytes.size());
    for (const float token : token_order_.to_floats()) {
      const auto row = static_cast<int64_t>(token);
      bytes.insert(bytes.end(), stored.row(row), stored.row(row + 1));
    }
    stored.file->release(stored.bytes);
    Parameter sorted = output_;
    sorted.view({.type = stored.type, .rows = stored.rows, .cols = stored.cols, .bytes = bytes}, output_.type);
    const int64_t size = rows_ / clusters_;
    std::vector<compute::WeightSource> parts(clusters_);
    for (int i = 0; i < clusters_; ++i) parts[i] = sorted.source(i * size, size);
    MISER_ASSIGN(clustered_.weights, backend.load_matrix(parts));
    clustered_.tokens = *token_order_.as_vector;
    return {};
  }

  int rows_;
  int vocabulary_ = 0;  // the rows that may be sampled
  int state_width_;     // 0 without a projection
  int clusters_;
  compute::ClusteredHead clustered_;
  Parameter norm_;
  Parameter output_;
  Parameter state_projection_;
  Parameter centroids_;
  Parameter token_order_;
  compute::Buffer logits_;
  compute::Buffer sorted_logits_;
};

}  // namespace

std::unique_ptr<Block> draft_input(const Scope& scope, const DraftInputSpec& spec) {
  return std::make_unique<DraftInput>(scope, spec);
}

std::unique_ptr<Head> draft_head(const Scope& scope, const DraftHeadSpec& spec) {
  return std::make_unique<DraftHead>(scope, spec);
}

}  // namespace miser::model
