#include "loop/shrink/check.h"

namespace miser::shrink {

Result<Check> Check::prepare(const Original& original, const Samples& held_out, const Workshop& workshop) {
  Check check(original, held_out, workshop);
  check.residuals_ = embed(original.parameters.embedding.tensor, held_out);
  const std::vector<Place> places = places_of(original.config);
  for (int64_t done = 0; const Place place : places) {
    MISER_ASSIGN(LoadedHalf half, LoadedHalf::load(original, place, original.parameters.layers[place.layer], workshop));
    MISER_TRY(half.advance(held_out, check.residuals_));
    MISER_TRY(workshop.progress("running the original", ++done, std::ssize(places)));
  }
  return check;
}

Result<std::unique_ptr<model::Model>> Check::load(const std::string& path,
                                                  std::optional<weights::TensorType> quant) const {
  MISER_ASSIGN(const auto checkpoint, weights::Checkpoint::open(path));
  MISER_ASSIGN(auto backend, workshop_.make_backend());
  return model::Model::load(checkpoint, std::move(backend),
                            {.quant = quant,
                             .context = sample_tokens(original_.config),
                             .max_sequences = 1,
                             .vocabulary = original_.tokenizer.size()});
}

Result<Quality> Check::measure(model::Model& model) {
  MISER_ASSIGN(LoadedHead head, LoadedHead::load(original_, original_.parameters.head(), workshop_));
  std::vector<int64_t> starts = {0};
  for (const auto& sample : held_out_) starts.push_back(starts.back() + std::ssize(sample));
  const Logits expected = [&](size_t sample, int first, int count) {
    return head.logits(residuals_, starts[sample] + first, count);
  };
  return measure_quality(held_out_, logits_of(model, held_out_), expected, workshop_);
}

}  // namespace miser::shrink
