#include "loop/shrink/pieces.h"

#include <algorithm>
#include <cmath>

#include "engine/weights/blocks.h"

namespace miser::shrink {
namespace {

constexpr int kStepPages = 4 * kMaxSampleTokens / api::kPageTokens;  // short samples leave pages part empty

int pages_of(size_t tokens) { return api::pages_for(static_cast<int64_t>(tokens)); }

}  // namespace

int sample_tokens(const model::Config& config) {
  const int window = std::ranges::max(config.layers, {}, &model::LayerConfig::window).window;
  return std::min(kMaxSampleTokens, window > 0 ? window : config.context);
}

Matrix embed(const weights::Tensor& embedding, const Samples& samples) {
  Matrix residuals(count_tokens(samples), embedding.cols);
  int64_t row = 0;
  for (const auto& sample : samples) {
    for (const api::TokenId token : sample) weights::dequantize(embedding.type, embedding.row(token), residuals[row++]);
  }
  return residuals;
}

Matrix normalized(const Matrix& residuals, int64_t first, int64_t count, std::span<const float> weight, float epsilon) {
  Matrix normed(count, residuals.cols());
  for (int64_t row = 0; row < count; ++row) {
    std::ranges::transform(residuals[first + row], weight, normed[row].begin(), std::multiplies());
    scale(normed[row], 1 / std::sqrt(mean_square(residuals[first + row]) + epsilon));
  }
  return normed;
}

std::vector<Place> places_of(const model::Config& config) {
  std::vector<Place> places;
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    for (const model::Half half : model::kHalves) places.push_back({layer, half});
  }
  return places;
}

Result<LoadedHalf> LoadedHalf::load(const Original& original, Place place, const model::LayerParameters& parameters,
                                    const Workshop& workshop) {
  const model::Config& config = original.config;
  LoadedHalf loaded;
  loaded.go_on_ = workshop.go_on;
  MISER_ASSIGN(loaded.backend_, workshop.make_backend());
  compute::Backend& backend = *loaded.backend_;
  const model::Loader loader = model::Loader::of(backend, config, original.parameters);
  const model::LayerConfig& layer = config.layers[place.layer];
  if (place.half == model::Half::attention) {
    MISER_ASSIGN(auto half, model::AttentionHalf::load(loader, layer, parameters));
    MISER_ASSIGN(half.attention.cache,
                 backend.create_kv({layer.kv_heads, layer.head_size, backend.default_kv(), 0, kStepPages}));
    loaded.half_ = half;
    loaded.inner_width_ = half.query_width;
  } else {
    MISER_ASSIGN(loaded.half_, model::FeedForwardHalf::load(loader, parameters, {}));
    loaded.inner_width_ = layer.inner_width;
  }
  MISER_ASSIGN(loaded.buffers_, model::LayerBuffers::create(backend, config, kMaxSampleTokens));
  return loaded;
}

Status LoadedHalf::observe(const Samples& samples, const Matrix& residuals, const Observer& observer) {
  const bool attends = std::holds_alternative<model::AttentionHalf>(half_);
  return run(samples, residuals, [&](int64_t first, int rows) {
    Matrix inner = read(attends ? buffers_.attended : buffers_.inner, rows, inner_width_);
    observer(first, inner, read(buffers_.residual, rows, residuals.cols()));
  });
}

Status LoadedHalf::advance(const Samples& samples, Matrix& residuals) {
  return run(samples, residuals, [&](int64_t first, int rows) {
    for (int row = 0; row < rows; ++row) backend_->read_row(buffers_.residual, row, residuals[first + row]);
  });
}

Status LoadedHalf::run(const Samples& samples, const Matrix& residuals, const std::function<void(int64_t, int)>& ran) {
  std::array<api::PageId, kStepPages> pages;
  for (int page = 0; page < kStepPages; ++page) pages[page] = api::PageId{page};
  int64_t first = 0;
  for (auto sample = samples.begin(); sample != samples.end();) {
    api::StepPlan plan;
    int rows = 0;
    for (int used = 0; sample != samples.end(); ++sample) {
      const int needed = pages_of(sample->size());
      if (rows + sample->size() > kMaxSampleTokens || used + needed > kStepPages) break;
      plan.sequences.push_back({.tokens = *sample, .pages = {std::span(pages).subspan(used, needed)}});
      rows += static_cast<int>(sample->size());
      used += needed;
    }
    MISER_CHECK(rows > 0);
    for (int row = 0; row < rows; ++row) backend_->write_row(buffers_.residual, row, residuals[first + row]);
    backend_->begin(plan);
    if (const auto* attention = std::get_if<model::AttentionHalf>(&half_)) attention->run(*backend_, buffers_, false);
    if (const auto* feed_forward = std::get_if<model::FeedForwardHalf>(&half_)) feed_forward->run(*backend_, buffers_);
    api::StepResult nothing;
    backend_->finish(nothing);
    ran(first, rows);
    first += rows;
    MISER_TRY(go_on_());
  }
  return {};
}

Matrix LoadedHalf::read(compute::Buffer buffer, int rows, int64_t width) const {
  Matrix values(rows, width);
  for (int row = 0; row < rows; ++row) backend_->read_row(buffer, row, values[row]);
  return values;
}

Result<LoadedHead> LoadedHead::load(const Original& original, const compute::WeightSource& head,
                                    const Workshop& workshop) {
  LoadedHead loaded;
  MISER_ASSIGN(loaded.backend_, workshop.make_backend());
  compute::Backend& backend = *loaded.backend_;
  loaded.norm_ = {backend.load_vector(original.parameters.final_norm), original.config.norm_epsilon};
  MISER_ASSIGN(loaded.head_, backend.load_matrix({&head, 1}));
  MISER_ASSIGN(loaded.residual_, backend.create_buffer(kMaxRows, original.config.width));
  MISER_ASSIGN(loaded.normed_, backend.create_buffer(kMaxRows, original.config.width));
  MISER_ASSIGN(loaded.logits_, backend.create_buffer(kMaxRows, static_cast<int>(head.tensor.rows)));
  loaded.vocabulary_ = original.tokenizer.size();
  return loaded;
}

Matrix LoadedHead::logits(const Matrix& residuals, int64_t first, int count) {
  Matrix logits(count, vocabulary_);
  for (int done = 0; done < count; done += kMaxRows) {
    const int rows = std::min(kMaxRows, count - done);
    const std::vector<api::TokenId> any_tokens(rows);
    const api::StepPlan plan = {{{.tokens = any_tokens}}};
    for (int row = 0; row < rows; ++row) backend_->write_row(residual_, row, residuals[first + done + row]);
    backend_->begin(plan);
    backend_->rms_norm(residual_, norm_, normed_);
    backend_->linear(normed_, head_, std::nullopt, logits_);
    api::StepResult nothing;
    backend_->finish(nothing);
    for (int row = 0; row < rows; ++row) backend_->read_row(logits_, row, logits[done + row]);
  }
  return logits;
}

}  // namespace miser::shrink
