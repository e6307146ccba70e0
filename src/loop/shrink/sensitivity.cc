#include "loop/shrink/sensitivity.h"

#include <algorithm>
#include <cmath>

#include "core/run/statistics.h"
#include "engine/weights/gguf_writer.h"
#include "engine/weights/quantize.h"
#include "loop/shrink/calibration.h"
#include "loop/shrink/grids.h"

namespace miser::shrink {
namespace {

using weights::TensorType;

constexpr int64_t kTrialTokens = 4096;  // that the matrices are rounded on
constexpr int64_t kProbeTokens = 384;
constexpr size_t kProbeLength = 96;

// One matrix's effect would drown in the rounding of activations, so its error is magnified, and the change that this
// makes to the residual is brought to a fixed share of it. Divergence grows with the square of both.
constexpr float kMagnification = 4;
constexpr double kResidualShare = 0.15;

// The probe text's residuals, in a model in which only one matrix is rounded.
struct Probe {
  Matrix residuals;
  double gain = 0;  // from their divergence to the matrix's own
};

Probe make_probe(Matrix changed, const Matrix& clean, double magnification) {
  std::ranges::transform(changed.values(), clean.values(), changed.values().begin(), std::minus());
  double squared_share = 0;
  for (int64_t row = 0; row < clean.rows(); ++row) {
    squared_share += mean_square(changed[row]) / (mean_square(clean[row]) + 1e-30) / static_cast<double>(clean.rows());
  }
  const double factor = kResidualShare / std::sqrt(squared_share + 1e-30);
  scale(changed.values(), factor);
  std::ranges::transform(changed.values(), clean.values(), changed.values().begin(), std::plus());
  return {std::move(changed), 1 / std::pow(factor * magnification, 2)};
}

// The divergences are relative to the first type's, by each type's squared error on a patch of the matrix.
Menu relative_menu(const weights::Tensor& matrix, const Algebra& algebra) {
  constexpr int64_t kPatchSide = 256;
  Matrix patch(std::min(kPatchSide, matrix.rows), std::min(kPatchSide, matrix.cols));
  for (int64_t row = 0; row < patch.rows(); ++row) {
    weights::dequantize(matrix.type, matrix.row(row * matrix.rows / patch.rows()), patch[row]);
  }
  const Curvature flat = Curvature::flat(static_cast<int>(patch.cols()));
  Menu menu;
  for (const TensorType type : types_for_width(matrix.cols)) {
    Matrix errors(round_matrix(patch.tensor(), type, flat, algebra).tensor());
    std::ranges::transform(errors.values(), patch.values(), errors.values().begin(), std::minus());
    menu.push_back({type, weights::gguf_bytes(type, matrix.rows, matrix.cols), mean_square(errors.values()) + 1e-30});
  }
  const double first = menu.front().kl;
  for (Choice& choice : menu) choice.kl /= first;
  return menu;
}

class Prober {
 public:
  Prober(const Original& original, Samples text, const Workshop& workshop)
      : original_(original),
        workshop_(workshop),
        text_(std::move(text)),
        clean_(embed(original.parameters.embedding.tensor, text_)) {
    const Curvature flat = Curvature::flat(original.config.width);
    const Rounded rows = round_matrix(clean_.tensor(), types_for_width(clean_.cols()).front(), flat, workshop.algebra);
    probes_.push_back(make_probe(Matrix(rows.tensor()), clean_, 1));
  }

  std::vector<Menu> menus;

  // Takes the probes so far through this half, and starts one for each of its matrices.
  Status pass(Place place, HalfWeights half) {
    const Matrix before = clean_;
    const auto load = [&] {
      return LoadedHalf::load(original_, place, half.parameters(0, TensorType::q8_0), workshop_);
    };
    {
      MISER_ASSIGN(LoadedHalf loaded, load());
      MISER_TRY(loaded.advance(text_, clean_));
      for (Probe& probe : probes_) MISER_TRY(loaded.advance(text_, probe.residuals));
    }
    for (size_t i = 0; i < half.exact.size(); ++i) {
      menus.push_back(relative_menu(half.exact[i].tensor(), workshop_.algebra));
      Matrix magnified(half.rounded[i].tensor());
      std::ranges::transform(magnified.values(), half.exact[i].values(), magnified.values().begin(),
                             [](float rounded, float exact) { return exact + kMagnification * (rounded - exact); });
      std::swap(magnified, half.exact[i]);
      MISER_ASSIGN(LoadedHalf loaded, load());
      std::swap(magnified, half.exact[i]);
      Matrix changed = before;
      MISER_TRY(loaded.advance(text_, changed));
      probes_.push_back(make_probe(std::move(changed), clean_, kMagnification));
    }
    return {};
  }

  Status finish(const Rounded& rounded_head) {
    const model::Parameters& parameters = original_.parameters;
    const weights::Tensor& stored = parameters.head().tensor;
    MISER_ASSIGN(LoadedHead head,
                 LoadedHead::load(original_, {stored, weights::running_type(stored, TensorType::q8_0)}, workshop_));
    const Matrix expected = log_probabilities(head, clean_);
    std::vector<double> own;
    for (const Probe& probe : probes_) {
      own.push_back(probe.gain * divergence(expected, log_probabilities(head, probe.residuals)));
      MISER_TRY(workshop_.progress("ranking matrices", std::ssize(own), std::ssize(probes_)));
    }
    std::ranges::rotate(own, own.begin() + 1);  // the embedding follows the layers
    menus.push_back(relative_menu(parameters.embedding.tensor, workshop_.algebra));
    if (parameters.own_head) {
      menus.push_back(relative_menu(stored, workshop_.algebra));
      own.push_back(0);
    }
    MISER_ASSIGN(head, LoadedHead::load(original_, {rounded_head.tensor(), rounded_head.type}, workshop_));
    own.back() += divergence(expected, log_probabilities(head, clean_));
    for (size_t i = 0; i < menus.size(); ++i) {
      if (!std::isfinite(own[i])) return invalid("the logits are not finite");
      for (Choice& choice : menus[i]) choice.kl *= own[i];
    }
    return {};
  }

 private:
  Matrix log_probabilities(LoadedHead& head, const Matrix& residuals) const {
    Matrix logits = head.logits(residuals, 0, static_cast<int>(residuals.rows()));
    workshop_.algebra.in_runs(logits.rows(), 1, [&](int64_t row, int64_t) {
      workshop_.algebra.kernels().log_softmax(logits[row].data(), logits.cols());
    });
    return logits;
  }

  double divergence(const Matrix& expected, const Matrix& found) const {
    std::vector<double> rows(expected.rows());
    workshop_.algebra.in_runs(expected.rows(), 1, [&](int64_t row, int64_t) {
      rows[row] = workshop_.algebra.kernels().divergence(expected[row].data(), found[row].data(), found.cols());
    });
    return std::abs(*run::mean(rows));
  }

  const Original& original_;
  const Workshop& workshop_;
  const Samples text_;
  Matrix clean_;
  std::vector<Probe> probes_;
};

}  // namespace

Result<std::vector<Menu>> measure_sensitivity(const Original& original, const Samples& samples,
                                              const Workshop& workshop) {
  Samples rest = samples;
  Samples text;
  while (count_tokens(text) < kProbeTokens && 2 * rest.size() > samples.size() + 1) {
    text.push_back(std::move(rest.back()));
    text.back().resize(std::min(text.back().size(), kProbeLength));
    rest.pop_back();
  }
  const Samples trial = take_tokens(rest, kTrialTokens);

  Calibration calibration(original, trial, {.corrects = false}, workshop);
  Prober prober(original, std::move(text), workshop);
  const std::vector<Place> places = places_of(original.config);
  for (int64_t done = 0; const Place place : places) {
    model::LayerParameters layer = original.parameters.layers[place.layer];
    std::vector<TensorType> types;
    for (const auto* matrix : layer.matrices(place.half)) types.push_back(types_for_width(matrix->tensor.cols).front());
    MISER_ASSIGN(HalfWeights half, calibration.round_half(place, types));
    MISER_TRY(prober.pass(place, std::move(half)));
    MISER_TRY(workshop.progress("measuring sensitivity", ++done, std::ssize(places)));
  }
  MISER_ASSIGN(const Rounded head, calibration.round_head(types_for_width(original.config.width).front()));
  MISER_TRY(prober.finish(head));
  return std::move(prober.menus);
}

}  // namespace miser::shrink
