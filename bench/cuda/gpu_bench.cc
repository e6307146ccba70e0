// The program behind bench/gpu. It prints a line of JSON for each result.
//
//   gpu_bench check       runs the op suite
//   gpu_bench ceilings
//   gpu_bench time TYPE LAYERS WIDTH INNER HEADS KV_HEADS VOCABULARY CASE...
//                         times cases of `miser bench` on a Llama of that shape, with made-up weights

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

#include "core/base/log.h"
#include "core/base/machine.h"
#include "engine/compute/cuda/cuda_backend.h"
#include "engine/compute/op_suite/op_suite.h"
#include "engine/compute/op_suite/specimens.h"
#include "engine/model/blocks/attention.h"
#include "engine/model/blocks/embedding.h"
#include "engine/model/blocks/mlp.h"
#include "engine/model/heads/lm.h"
#include "engine/model/stack.h"
#include "engine/weights/quantize.h"
#include "loop/bench/bench_case.h"

namespace miser {
namespace {

using weights::TensorType;

constexpr int kRounds = 5;
constexpr int kDecodeTokens = 32;

struct Shape {
  TensorType type;
  int layers, width, inner, heads, kv_heads, vocabulary;
};

class MadeUpLlama final : public model::Stack {
 public:
  using Stack::Stack;

  Status load(const Shape& shape, std::span<const bench::BenchCase> cases) {
    const int head_size = shape.width / shape.heads;
    model::Network network = {.config = {.width = shape.width, .norm_epsilon = 1e-5F, .query_heads = shape.heads}};
    model::Config& config = network.config;
    config.may_tie_head = true;
    config.layers.assign(shape.layers,
                         {.kv_heads = shape.kv_heads, .head_size = head_size, .inner_width = shape.inner});
    for (int i = 0; i < head_size; i += 2) network.rope_frequencies.push_back(std::pow(5e5, -1.0 * i / head_size));

    // All layers share one set of tensors.
    const std::vector<float> ones(shape.width, 1);
    const weights::Tensor norm = {"made up", TensorType::f32, 1, shape.width, std::as_bytes(std::span(ones))};
    const weights::Tensor kv = matrix(shape.type, shape.kv_heads * head_size, shape.width);
    const weights::Tensor square = matrix(shape.type, shape.width, shape.width);
    const weights::Tensor up = matrix(shape.type, shape.inner, shape.width);
    const TensorType head_type = shape.type == TensorType::q4_0 ? TensorType::q6_k : shape.type;  // as --quant has it
    const weights::TensorSet tensors = {
        .by_name = {{"token_embd.weight", matrix(head_type, shape.vocabulary, shape.width)},
                    {"attn_norm.weight", norm},
                    {"attn_q.weight", square},
                    {"attn_k.weight", kv},
                    {"attn_v.weight", kv},
                    {"attn_output.weight", square},
                    {"ffn_norm.weight", norm},
                    {"ffn_gate.weight", up},
                    {"ffn_up.weight", up},
                    {"ffn_down.weight", matrix(shape.type, shape.width, shape.inner)},
                    {"output_norm.weight", norm}}};
    model::Inventory inventory = {.tensors = tensors, .is_gguf = true};
    const model::Scope scope(config, inventory);
    network.add_input(model::embedding(scope));
    for (int layer = 0; layer < shape.layers; ++layer) {
      network.add(model::attention(scope));
      network.add(model::gated_mlp(scope));
    }
    model::add_decoder_head(scope, network);
    MISER_TRY(inventory.status);
    MISER_TRY(load_blocks(std::move(network)));

    api::ExecutorLimits sizes = {
        .vocabulary = shape.vocabulary, .step_tokens = 1, .step_outputs = 1, .page_groups = {{}}};
    for (const bench::BenchCase& each : cases) {
      sizes.context = std::max(sizes.context, each.depth + each.tokens);
      sizes.step_tokens = std::max({sizes.step_tokens, each.streams, each.prefill ? each.tokens : 1});
      sizes.step_outputs = std::max(sizes.step_outputs, each.streams);
      const int pages = each.streams * ((each.depth + each.tokens) / api::kPageTokens + 1);
      sizes.page_groups[0].pages = std::max(sizes.page_groups[0].pages, pages);
    }
    return allocate(sizes, compute::KvType::f16);
  }

  void run(const api::StepPlan& plan, api::StepResult& result) override {
    Stack::run(plan, result);
    for (const api::Sampled& sampled : result.outputs) MISER_CHECK(sampled.chosen.token != api::Sampled::kFailed);
  }

 private:
  // A few hundred random rows, over and over.
  weights::Tensor matrix(TensorType type, int rows, int cols) {
    const int64_t row_bytes = weights::row_bytes(type, cols);
    std::vector<std::byte>& bytes = kept_.emplace_back(rows * row_bytes);
    constexpr int kDistinct = 251;
    for (int row = 0; row < rows; ++row) {
      std::byte* const at = &bytes[row * row_bytes];
      if (row >= kDistinct) {
        std::memcpy(at, at - kDistinct * row_bytes, row_bytes);
        continue;
      }
      const compute::Floats values = specimens_.normal(cols, 1 / std::sqrt(static_cast<float>(cols)));
      if (type != TensorType::bf16) weights::quantize(type, values, at);
      for (int i = 0; i < cols && type == TensorType::bf16; ++i)
        std::memcpy(at + 2 * i, reinterpret_cast<const char*>(&values[i]) + 2, 2);
    }
    return {"made up", type, rows, cols, bytes};
  }

  compute::Specimens specimens_;
  std::deque<std::vector<std::byte>> kept_;
};

Status time_case(const bench::BenchCase& bench_case, MadeUpLlama& model, compute::Backend& backend) {
  MISER_ASSIGN(bench::CaseRunner case_runner, bench::CaseRunner::prepare(bench_case, {}, model));
  case_runner.run();
  std::vector<double> seconds(kRounds);
  for (double& each : seconds) each = base::to_seconds(case_runner.run());
  std::ranges::sort(seconds);
  std::vector<compute::OpCost> costs;
  MISER_TRY(backend.profile(&costs));
  case_runner.run();
  MISER_TRY(backend.profile(nullptr));
  compute::OpCost total;
  std::string ops;
  for (const compute::OpCost& cost : costs) {
    total += cost;
    ops += fmt::format(R"({}"{}": {})", ops.empty() ? "" : ", ", cost.op, base::to_ms(cost.time));
  }
  fmt::print(R"({{"case": "{}", "seconds": {}, "tokens": {}, "bytes": {}, "multiply_adds": {}, "ops_ms": {{{}}}}})"
             "\n",
             bench_case.name, seconds[kRounds / 2], bench_case.tokens * bench_case.streams, total.bytes,
             total.multiply_adds, ops);
  return {};
}

Status run(std::span<const std::string> words) {
  const std::string_view action = words.empty() ? std::string_view() : words[0];
  if (action == "ceilings") {
    MISER_ASSIGN(const compute::CudaCeilings ceilings, compute::measure_cuda_ceilings());
    fmt::print("{{\"memory\": {}, \"bf16\": {}}}\n", ceilings.memory, ceilings.bf16);
    return {};
  }
  MISER_ASSIGN(auto backend, compute::make_cuda_backend(static_cast<int>(base::allowed_cpus().size())));
  if (action == "check") {
    MISER_ASSIGN(const int cases, compute::run_op_suite(*backend));
    fmt::print("{{\"device\": \"{}\", \"cases\": {}}}\n", backend->name(), cases);
    return {};
  }
  if (action != "time" || words.size() < 9 || !weights::type_named(words[1])) return invalid("bench/gpu runs this");
  const auto count = [&](int index) { return std::atoi(words[index].c_str()); };
  std::vector<bench::BenchCase> cases;
  for (const std::string& name : words.subspan(8)) {
    MISER_ASSIGN(cases.emplace_back(), bench::BenchCase::parse(name, kDecodeTokens));
  }
  MadeUpLlama model(std::move(backend));
  MISER_TRY(
      model.load({*weights::type_named(words[1]), count(2), count(3), count(4), count(5), count(6), count(7)}, cases));
  for (const bench::BenchCase& each : cases) MISER_TRY(time_case(each, model, model.backend()));
  return {};
}

}  // namespace
}  // namespace miser

int main(int count, char** words) {
  const miser::Status status = miser::run(std::vector<std::string>(words + 1, words + count));
  if (!status.ok()) miser::base::log_line(status.error().message);
  return status.ok() ? 0 : 1;
}
