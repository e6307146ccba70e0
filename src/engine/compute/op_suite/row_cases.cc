#include "engine/compute/op_suite/trial.h"

namespace miser::compute {
namespace {

Result<Rows> norms_and_sums(Trial& trial, int width) {
  Backend& backend = trial.backend;
  MISER_ASSIGN(const Buffer in, trial.buffer(trial.normal_rows(3, 2 * width)));
  MISER_ASSIGN(const Buffer out, trial.buffer(trial.normal_rows(3, width)));
  const Norm first = trial.norm(width);
  const Norm second = trial.norm(width);
  return trial.step(3, out, [&] {
    backend.rms_norm(in, first, in);
    backend.add(in.first(width), second, out);
    backend.rms_norm(out, first, in.first(width));
    backend.add(in.first(width), std::nullopt, out);
    backend.add(in.columns(width, width), std::nullopt, out);
  });
}

Result<Rows> gates(Trial& trial, Activation activation) {
  constexpr int kWidth = 1100;
  MISER_ASSIGN(const Buffer in, trial.buffer(trial.normal_rows(3, 2 * kWidth + 1)));
  MISER_ASSIGN(const Buffer out, trial.backend.create_buffer(3, kWidth));
  return trial.step(3, out, [&] {
    trial.backend.scale(in.first(kWidth), 4);
    trial.backend.gate(in.first(kWidth), activation, in.columns(kWidth + 1, kWidth), out);
    trial.backend.gate(in.columns(kWidth, 1), Activation::sigmoid, out, out);
  });
}

Result<Rows> kept_rows(Trial& trial) {
  MISER_ASSIGN(const Buffer values, trial.buffer(trial.normal_rows(9, 1100)));
  return trial.step(std::vector<api::TokenId>(9), 7, values, [&] { trial.backend.keep_output_rows({values}); });
}

}  // namespace

void add_row_cases(std::vector<Case>& cases) {
  for (const int width : {21, 4200}) {
    cases.push_back(
        {fmt::format("norms of {}", width), kFloatError, [=](Trial& trial) { return norms_and_sums(trial, width); }});
  }
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh})
    cases.push_back({"a gate", kFloatError, [=](Trial& trial) { return gates(trial, activation); }});
  cases.push_back({"keeping rows", 0, kept_rows});
}

}  // namespace miser::compute
