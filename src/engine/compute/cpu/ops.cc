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
  OpCost operator()(const InsertEmbeddingsOp& /*op*/) const { return {"embedding"}; }
  OpCost operator()(const RmsNormOp& /*op*/) const { return {"norm"}; }
  OpCost operator()(const LayerNormOp& /*op*/) const { return {"norm"}; }
  OpCost operator()(const HadamardOp& /*op*/) const { return {"norm"}; }
  OpCost operator()(const AddOp& /*op*/) const { return {"add and gate"}; }
  OpCost operator()(const ScaleOp& /*op*/) const { return {"add and gate"}; }
  OpCost operator()(const GateOp& /*op*/) const { return {"add and gate"}; }
  OpCost operator()(const RopeTableOp& /*op*/) const { return {"rotate and store"}; }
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

  OpCost operator()(const ClusteredHeadOp& op) const {
    const int64_t visits = int64_t{op.rows} * op.active;
    const int64_t weights = int64_t{op.matrix->inputs()} * op.matrix->outputs();
    return {"output head", {}, op.matrix->bytes() / op.scores.width * visits, weights / op.scores.width * visits};
  }

  OpCost operator()(const MoeOp& op) const {
    const auto& [gate_and_up, down] = op.experts->all.front();
    const int64_t weights = int64_t{3} * down.inputs() * down.outputs();
    return {"experts", {}, op.experts->last_used * (gate_and_up.bytes() + down.bytes()), weights * op.rows * op.active};
  }

  OpCost operator()(const DeltaNetOp& op) const {
    const StateShape& shape = op.states->shape;
    const int64_t entries = int64_t{shape.key_size} * shape.value_width();
    return {"recurrence", {}, entries * int64_t{sizeof(float)} * std::ssize(op.plan->sequences), 3 * entries * op.rows};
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

void list_head_panels(const PackedMatrix& head, std::span<const Row> rows, int tokens, std::vector<int>& panels) {
  constexpr int kWord = 64;  // a multiple of any panel's rows
  const int height = head.panel_rows();
  panels.clear();
  panels.reserve(divide_up(tokens, height));
  if (!std::ranges::all_of(rows, [](const Row& row) { return row.sequence->shortlist != nullptr; })) return;
  for (int first = 0; first < tokens; first += height) {
    const uint64_t bits = ((uint64_t{1} << height) - 1) << first % kWord;
    const auto wants = [&](const Row& row) { return (row.sequence->shortlist[first / kWord] & bits) != 0; };
    if (std::ranges::any_of(rows, wants)) panels.push_back(first / height);
  }
}

void OpRunner::operator()(const EmbedOp& op) const {
  for_rows(pool, std::ssize(op.rows), op.out.width,
           [&](int r) { op.table->read_row(op.rows[r].token(), op.out.row(r)); });
}

void OpRunner::operator()(const InsertEmbeddingsOp& op) const {
  for_rows(pool, std::ssize(op.rows), op.out.width,
           [&](int r) { std::ranges::copy(op.rows[r].embedding(op.out.width), op.out.row(r)); });
}

void OpRunner::operator()(const LayerNormOp& op) const {
  for_rows(pool, op.rows, op.values.width, [&](int r) {
    kernels.layer_norm(op.values.row(r), op.weight, op.bias, op.values.width, op.epsilon);
    if (op.then) kernels.hadamard_blocks(op.values.row(r), op.values.width, op.then->out.row(r));
  });
}

void OpRunner::operator()(const HadamardOp& op) const {
  for_rows(pool, op.rows, op.in.width,
           [&](int r) { kernels.hadamard_blocks(op.in.row(r), op.in.width, op.out.row(r)); });
}

void OpRunner::operator()(const RmsNormOp& op) const {
  for_rows(pool, op.rows, op.in.width, [&](int r) {
    const auto size = static_cast<int>(op.weight.size());
    for (int first = 0; first < op.in.width; first += size) {
      kernels.rms_norm(op.in.row(r) + first, op.weight.data(), size, op.epsilon, op.out.row(r) + first);
    }
  });
}

void OpRunner::operator()(const AddOp& op) const {
  for_rows(pool, op.rows, op.in.width, [&](int r) {
    float* const in = op.in.row(r);
    if (op.weight != nullptr) kernels.rms_norm(in, op.weight, op.in.width, op.epsilon, in);
    std::transform(in, in + op.in.width, op.sum.row(r), op.sum.row(r), std::plus());
  });
}

void OpRunner::operator()(const ScaleOp& op) const {
  for_rows(pool, op.rows, op.values.width,
           [&](int r) { scale_row(op.values.row(r), op.values.width, op.factor, op.values.row(r)); });
}

void OpRunner::operator()(const GateOp& op) const {
  for_rows(pool, op.rows, op.in.width, [&](int r) {
    if (op.gates.width > 1)
      return kernels.gate(op.gates.row(r), op.activation, op.in.row(r), op.in.width, op.out.row(r));
    float factor = 1;
    kernels.gate(op.gates.row(r), op.activation, &factor, 1, &factor);
    scale_row(op.in.row(r), op.in.width, factor, op.out.row(r));
  });
}

void OpRunner::operator()(const AddRowsOp& op) const {
  for_rows(pool, std::ssize(op.rows), op.sum.width, [&](int r) {
    const int64_t index = op.key == RowKey::position ? op.rows[r].position : op.rows[r].segment();
    MISER_CHECK((index + 1) * op.sum.width <= std::ssize(op.table));
    std::transform(op.sum.row(r), op.sum.row(r) + op.sum.width, &op.table[index * op.sum.width], op.sum.row(r),
                   std::plus());
  });
}

void OpRunner::operator()(const LinearOp& op) const {
  const auto& [matrix, product, is_head, panels] = op;
  for (int r = 0; !panels.empty() && r < product.rows; ++r)
    std::fill_n(product.out.row(r), product.out.width, kExcluded);
  matrix->multiply(product, blocks, pool, panels);
}

void OpRunner::operator()(const RopeTableOp& op) const {
  const size_t pairs = op.frequencies.size();
  constexpr int kPairCost = 32;  // a sine and a cosine take as long as norming so many floats
  for_rows(pool, std::ssize(op.rows), static_cast<int>(pairs) * kPairCost, [&](int r) {
    float* const cosines = op.table + 4 * pairs * r;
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
}

void OpRunner::operator()(const KeepRowsOp& op) const {
  int kept = 0;
  for (int r = 0; r < std::ssize(op.rows); ++r) {
    if (!op.rows[r].is_output()) continue;
    if (kept != r) std::copy_n(op.buffer.row(r), op.buffer.width, op.buffer.row(kept));
    ++kept;
  }
}

void OpRunner::operator()(const SampleOp& op) const {
  pool.parallel_for(std::ssize(op.rows), [&](int64_t r, int thread) {
    Sampler& sampler = samplers[thread];
    float* const head_row = head_rows.row(thread);
    if (op.cap > 0) kernels.soft_cap(op.logits.row(r), op.tokens, op.cap);
    if (!sampler.open(op.logits.row(r), op.tokens)) {
      outputs[r] = {.chosen = {api::Sampled::kFailed}};
      return;
    }
    if (op.head != nullptr) {
      sampler.rescore_best(kRescoredTokens, [&](api::TokenId token) {
        op.head->read_row(token, head_row);
        float logit = kernels.dot(head_row, op.head_input.row(r), op.head->inputs());
        if (op.cap > 0) kernels.soft_cap(&logit, 1, op.cap);
        return logit;
      });
    }
    outputs[r] = sampler.sample(op.rows[r]);
  });
}

}  // namespace miser::compute
