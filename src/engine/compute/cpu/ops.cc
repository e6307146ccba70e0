#include "engine/compute/cpu/ops.h"

#include <cmath>

namespace miser::compute {
namespace {

// The most likely tokens get their logits again from activations that were not rounded. On SmolLM2-135M that takes away
// three fifths of the KL divergence that rounding the head's input adds.
constexpr int kRescoredTokens = 8;

struct Costing {
  OpCost operator()(const EmbedOp& /*op*/) const { return {"embedding"}; }
  OpCost operator()(const AddRowsOp& /*op*/) const { return {"embedding"}; }
  OpCost operator()(const NormOp& /*op*/) const { return {"norm"}; }
  OpCost operator()(const TurnsOp& /*op*/) const { return {"rotate and store"}; }
  OpCost operator()(const KvWrite& /*op*/) const { return {"rotate and store"}; }
  OpCost operator()(const KeepRowsOp& /*op*/) const { return {"keep output rows"}; }
  OpCost operator()(const SampleOp& /*op*/) const { return {"sampling"}; }

  OpCost operator()(const LinearOp& op) const {
    const PackedMatrix& matrix = *op.matrix;
    const std::string_view name = op.is_head                                 ? "output head"
                                  : matrix.gated()                           ? "gated linear"
                                  : op.product.mode == PanelStore::Mode::add ? "linear and add"
                                                                             : "linear";
    const int64_t weights = int64_t{matrix.inputs()} * matrix.outputs() * (matrix.gated() ? 2 : 1);
    return {name, {}, matrix.bytes(), weights * op.product.rows};
  }

  OpCost operator()(const AttentionOp& op) const {
    OpCost cost = {"attention"};
    for (size_t r = 0; r < op.rows.size(); ++r) {
      const Query query = op.sees(op.rows[r]);
      const int64_t positions = query.last + 1 - query.first;
      const bool follows = r > 0 && op.rows[r].sequence == op.rows[r - 1].sequence;
      cost.bytes += (follows ? 1 : positions) * op.cache->page_bytes() / api::kPageTokens;
      cost.multiply_adds += positions * 2 * op.query_heads * op.cache->shape.head_size;
    }
    return cost;
  }
};

}  // namespace

OpCost cost_of(const Op& op) { return std::visit(Costing(), op); }

void OpRunner::operator()(const EmbedOp& op) const {
  for_own_rows(member, static_cast<int>(op.rows.size()),
               [&](int r) { op.table->read_row(op.rows[r].token(), op.out.row(r)); });
  member.barrier();
}

void OpRunner::operator()(const NormOp& op) const {
  for_own_rows(member, op.rows, [&](int r) {
    if (op.bias != nullptr)
      return kernels.layer_norm(op.in.row(r), op.weight, op.bias, op.in.width, op.epsilon, op.out.row(r));
    kernels.rms_norm(op.in.row(r), op.weight, op.in.width, op.epsilon, op.out.row(r));
  });
  member.barrier();
}

void OpRunner::operator()(const AddRowsOp& op) const {
  for_own_rows(member, static_cast<int>(op.rows.size()), [&](int r) {
    const int64_t index = op.key == RowKey::position ? op.rows[r].position : op.rows[r].segment();
    MISER_CHECK((index + 1) * op.sum.width <= std::ssize(op.table));
    std::transform(op.sum.row(r), op.sum.row(r) + op.sum.width, &op.table[index * op.sum.width], op.sum.row(r),
                   std::plus());
  });
  member.barrier();
}

void OpRunner::operator()(const TurnsOp& op) const {
  const size_t pairs = op.frequencies.size();
  for_own_rows(member, static_cast<int>(op.rows.size()), [&](int r) {
    float* const cosines = op.turns + 4 * pairs * r;
    float* const sines = cosines + 2 * pairs;
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(op.rows[r].position) * op.frequencies[i];
      const size_t first = op.adjacent_pairs ? 2 * i : i;
      const size_t second = first + (op.adjacent_pairs ? 1 : pairs);
      cosines[first] = cosines[second] = std::cos(angle) * op.magnitude;
      sines[second] = std::sin(angle) * op.magnitude;
      sines[first] = -sines[second];
    }
  });
  member.barrier();
}

void OpRunner::operator()(const KeepRowsOp& op) const {
  if (member.index() == 0) {
    int kept = 0;
    for (int r = 0; r < std::ssize(op.rows); ++r) {
      if (!op.rows[r].is_output()) continue;
      if (kept != r) std::copy_n(op.buffer.row(r), op.buffer.width, op.buffer.row(kept));
      ++kept;
    }
  }
  member.barrier();
}

void OpRunner::operator()(const SampleOp& op) const {
  member.share(std::ssize(op.rows), [&](int64_t r) {
    if (!sampler.open(op.logits.row(r), op.tokens)) {
      outputs[r] = {.chosen = {api::Sampled::kFailed}};
      return;
    }
    if (op.head != nullptr) {
      sampler.rescore_best(kRescoredTokens, [&](api::TokenId token) {
        op.head->read_row(token, head_row);
        return kernels.dot(head_row, op.head_input.row(r), op.head->inputs());
      });
    }
    outputs[r] = sampler.sample(op.rows[r]);
  });
}

}  // namespace miser::compute
