#include "engine/compute/cpu/cpu_backend.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "core/base/machine.h"
#include "engine/compute/cpu/isa/choose.h"
#include "engine/compute/cpu/ops.h"

namespace miser::compute {
namespace {

constexpr int64_t kHugePageBytes = 2 << 20;
// A huge page over the golden ratio, which spreads any number of layers evenly.
constexpr int64_t kKvStagger = 316 << 12;

// The threads that run the steps of every model in the process. With a pool for each, the helpers of one model would
// still be spinning on the cores when the next model's step begins.
struct SharedPool {
  std::unique_ptr<base::ThreadPool> threads;
  std::mutex in_use;
};

// A pool lives as long as a back end uses it. Only `tune` and tests ask for several sizes.
Result<std::shared_ptr<SharedPool>> shared_pool(int threads) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<SharedPool>> by_size;
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<SharedPool> running = by_size[threads].lock()) return running;
  auto pool = std::make_shared<SharedPool>();
  MISER_ASSIGN(pool->threads, base::ThreadPool::start(threads));
  by_size[threads] = pool;
  return pool;
}

// Records a step's ops, and runs them all when it is finished.
class CpuBackend final : public Backend {
 public:
  CpuBackend(Isa isa, std::shared_ptr<SharedPool> pool)
      : isa_(isa),
        pool_(std::move(pool)),
        attention_(*isa.kernels, threads()),
        moe_runner_(*isa.kernels),
        delta_nets_(threads(), DeltaNet(*isa.kernels)),
        samplers_(threads(), Sampler(*isa.kernels)) {}

  std::string name() const override { return fmt::format("cpu {}", isa_.name); }
  Status supports(OptionalOp /*op*/) const override { return {}; }
  int64_t available_memory() const override { return base::available_memory(); }
  bool commits_lazily() const override { return true; }

  Result<Matrix> load_matrix(std::span<const WeightSource> parts) override { return pack(parts, false); }

  Result<Matrix> load_gated(const WeightSource& gate, const WeightSource& up) override {
    MISER_CHECK(gate.tensor.rows == up.tensor.rows);
    return pack(std::array{gate, up}, true);
  }

  Result<Experts> load_experts(std::span<const GatedSource> sources) override {
    MISER_ASSIGN(const LoadingPool pool, loading_pool());
    MISER_ASSIGN(PackedExperts experts, PackedExperts::pack(sources, *isa_.kernels, weight_memory_, *pool.threads));
    most_experts_ = std::max(most_experts_, static_cast<int>(sources.size()));
    MISER_TRY(moe_runner_.reserve_for(work_memory_, experts));
    MISER_TRY(reserve_scratch());
    return keep<Experts>(experts_, std::move(experts));
  }

  Vector load_vector(std::span<const float> values) override {
    return keep<Vector>(vectors_, std::vector(values.begin(), values.end()));
  }

  Result<Buffer> create_buffer(int max_rows, int width) override {
    // Rows end on a whole run for the sampler. One more cache line keeps them from all falling into one cache set.
    FloatRows buffer = {.width = width, .stride = round_up(width, kLogitRun) + 16, .capacity = max_rows};
    MISER_ASSIGN(buffer.data, work_memory_.allocate<float>(buffer.stride * max_rows));
    most_rows_ = std::max(most_rows_, max_rows);
    MISER_TRY(reserve_scratch());
    return Buffer{keep<int>(buffers_, buffer), 0, width};
  }

  Result<KvLayer> create_kv(const KvShape& shape) override {
    KvCache cache = {shape, KvCache::head_page(shape),
                     shape.type == KvType::q8    ? &isa_.kernels->kv_q8
                     : shape.type == KvType::q16 ? &isa_.kernels->kv_q16
                                                 : &isa_.kernels->kv_f16};
    // Layers grow in step. If they began alike within a huge page, the system would have to clear a new one for each of
    // them in the same step, and every stream would stall.
    const int64_t stagger = std::ssize(caches_) * kKvStagger % kHugePageBytes;
    MISER_ASSIGN(cache.data, kv_memory_.allocate<std::byte>(round_up(cache.page_bytes() * shape.pages, kHugePageBytes) +
                                                            kHugePageBytes));
    cache.data += stagger;
    if (cache.head.head_size > widest_head_.head_size) widest_head_ = cache.head;
    MISER_TRY(reserve_scratch());
    return keep<KvLayer>(caches_, cache);
  }

  KvType default_kv() const override { return isa_.kernels->fast_words ? KvType::q16 : KvType::f16; }

  int64_t kv_page_bytes(const KvShape& shape) const override {
    return KvCache::head_page(shape).bytes * shape.kv_heads;
  }

  Result<StateLayer> create_states(const StateShape& shape, int slots, int snapshots) override {
    MISER_ASSIGN(const StateStore store, StateStore::create(shape, slots, snapshots, kv_memory_));
    for (DeltaNet& net : delta_nets_) MISER_TRY(net.reserve(work_memory_, store));
    return keep<StateLayer>(states_, store);
  }

  StateBytes state_bytes(const StateShape& shape) const override { return StateStore{shape}.bytes(); }

  void copy_page(KvLayer layer, api::PageId from, api::PageId to) override {
    std::ranges::copy(page_of(layer, from), page_of(layer, to).begin());
  }

  void export_page(PagedLayer layer, api::PageId page, std::span<std::byte> out) override {
    std::ranges::copy(page_of(layer, page), out.begin());
  }

  void import_page(PagedLayer layer, api::PageId page, std::span<const std::byte> in) override {
    std::ranges::copy(in, page_of(layer, page).begin());
  }

  void begin(const api::StepPlan& plan) override {
    list_rows(plan, all_rows_);
    rows_ = all_rows_;
    plan_ = &plan;
    ops_.clear();
    table_ropes_ = {};
    output_count_ = 0;
  }

  void embed(Matrix table, Buffer out) override { enqueue(EmbedOp{rows_, &at(table), at(out, at(table).inputs())}); }

  void rms_norm(Buffer in, Norm norm, Buffer out) override {
    MISER_CHECK(in.width % at(norm.weight).size() == 0);
    enqueue(RmsNormOp{row_count(), at(in), at(norm.weight), norm.epsilon, at(out, in.width)});
  }

  void add(Buffer in, std::optional<Norm> norm, Buffer sum) override {
    MISER_CHECK(!norm || std::ssize(at(norm->weight)) == in.width);
    enqueue(AddOp{row_count(), at(in), norm ? at(norm->weight).data() : nullptr, norm ? norm->epsilon : 0,
                  at(sum, in.width)});
  }

  void scale(Buffer values, float factor) override { enqueue(ScaleOp{row_count(), at(values), factor}); }

  void gate(Buffer gates, Activation activation, Buffer in, Buffer out) override {
    enqueue(GateOp{row_count(), at(gates, gates.width == 1 ? 1 : in.width), activation, at(in), at(out, in.width)});
  }

  void add_rows(Vector table, RowKey key, Buffer sum) override { enqueue(AddRowsOp{rows_, at(table), key, at(sum)}); }

  void insert_embeddings(Buffer out) override { enqueue(InsertEmbeddingsOp{rows_, at(out)}); }

  void layer_norm(Buffer values, Norm norm, Vector bias) override {
    const FloatRows rows = at(values, static_cast<int>(at(norm.weight).size()));
    enqueue(LayerNormOp{row_count(), rows, at(norm.weight).data(), at(bias).data(), norm.epsilon});
  }

  // After a layer norm of the same rows it joins that op, which saves a parallel loop and a pass through the cache.
  void hadamard(Buffer in, Buffer out) override {
    const HadamardOp op = {row_count(), at(in), at(out, in.width)};
    auto* const norm = ops_.empty() ? nullptr : std::get_if<LayerNormOp>(&ops_.back());
    if (norm != nullptr && !norm->then && norm->values.data == op.in.data && norm->values.width == op.in.width) {
      norm->then = op;
    } else {
      enqueue(op);
    }
  }

  void gelu_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) override {
    multiply(in, weights, bias, PanelStore::Mode::gelu, out);
  }

  void linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) override {
    multiply(in, weights, bias, PanelStore::Mode::assign, out);
  }

  void add_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer sum) override {
    multiply(in, weights, bias, PanelStore::Mode::add, sum);
  }

  void gated_linear(Buffer in, Matrix gate_and_up, Activation activation, Buffer out) override {
    multiply(in, gate_and_up, std::nullopt, PanelStore::Mode::gate, out, activation);
  }

  void clustered_head(Buffer in, Buffer scores, const ClusteredHead& head, Buffer sorted, Buffer logits) override {
    const PackedMatrix& matrix = at(head.weights);
    MISER_CHECK(matrix.runs() == 1 && head.active <= std::min(scores.width, ClusteredHead::kMostActive));
    enqueue(ClusteredHeadOp{row_count(), at(in, matrix.inputs()), at(scores), &matrix, at(head.tokens).data(),
                            head.active, at(sorted, matrix.outputs()), at(logits, matrix.outputs())});
  }

  void moe(Buffer in, Buffer scores, const Moe& moe, Buffer out) override {
    PackedExperts& experts = experts_[static_cast<size_t>(moe.experts)];
    const int width = experts.all.front().down.outputs();
    MISER_CHECK(moe.active > 0 && moe.active <= scores.width);
    enqueue(MoeOp{row_count(), at(in, width), at(scores, static_cast<int>(experts.all.size())), &experts, moe.active,
                  moe.renormalizes, moe.scales ? at(*moe.scales).data() : nullptr, moe.activation, at(out, width)});
  }

  void delta_net(Buffer in, const GatedDeltaNet& net, Buffer out) override {
    const StateStore& states = states_[static_cast<size_t>(net.states)];
    MISER_CHECK(rows_.size() == all_rows_.size());
    enqueue(DeltaNetOp{plan_, row_count(), at(in, states.shape.input_width()), &states, at(net.convolution).data(),
                       at(net.rates).data(), at(net.biases).data(), at(net.norm.weight).data(), net.norm.epsilon,
                       at(out, states.shape.value_width())});
  }

  void rotate_and_store(Buffer qkv, const Attention& attention) override {
    const KvCache& cache = at(attention.cache);
    const Rope& rope = attention.rope;
    const int rotary_size = 2 * static_cast<int>(at(rope.frequencies).size());
    MISER_CHECK(rotary_size <= cache.shape.head_size);
    const auto head_norm = [&](const std::optional<Norm>& norm) {
      return norm ? KvWrite::HeadNorm{at(norm->weight).data(), norm->epsilon} : KvWrite::HeadNorm{};
    };
    const float* const table = rotary_size == 0 ? nullptr : rope_table_for(rope);
    enqueue(KvWrite{rows_, qkv_rows(qkv, attention), &cache, attention.query_heads, head_norm(attention.query_norm),
                    head_norm(attention.key_norm), head_norm(attention.value_norm), !attention.shares_kv, rotary_size,
                    rope.pairs == Rope::Pairs::adjacent, table});
  }

  void attend(Buffer qkv, const Attention& attention, Buffer out) override {
    const KvCache& cache = at(attention.cache);
    enqueue(AttentionOp{rows_, qkv_rows(qkv, attention), &cache, attention.query_heads, attention.scale,
                        attention.window, at(out, attention.query_heads * cache.shape.head_size),
                        attention.bidirectional, attention.soft_cap, attention.past_only});
  }

  void keep_output_rows(std::initializer_list<Buffer> buffers) override {
    output_rows_.clear();
    std::ranges::copy_if(all_rows_, std::back_inserter(output_rows_), &Row::is_output);
    if (output_rows_.size() == rows_.size()) return;
    for (const Buffer buffer : buffers) enqueue(KeepRowsOp{rows_, at(buffer)});
    rows_ = output_rows_;
    table_ropes_ = {};
  }

  void sample(Buffer logits, int tokens, float cap) override {
    const FloatRows buffer = at(logits);
    MISER_CHECK(tokens <= buffer.width && logits.offset == 0);
    for (Sampler& sampler : samplers_) sampler.reserve(tokens);
    SampleOp op = {rows_, buffer, tokens, cap};
    auto* const head = ops_.empty() ? nullptr : std::get_if<LinearOp>(&ops_.back());
    if (head != nullptr && head->product.out.data == buffer.data) {
      head->is_head = true;
      list_head_panels(*head->matrix, rows_, tokens, head_panels_);
      head->panels = head_panels_;
      op.head = head->product.bias == nullptr && head->matrix->rounds_activations() ? head->matrix : nullptr;
      op.head_input = head->product.in;
    }
    output_count_ = rows_.size();
    enqueue(op);
  }

  void finish(api::StepResult& result) override {
    result.outputs.resize(output_count_);
    result.interrupted = false;
    if (costs_ != nullptr) ends_.resize(ops_.size());
    own_loading_pool_.reset();
    const std::lock_guard lock(pool_->in_use);
    const base::TimePoint start = base::Clock::now();
    const OpRunner runner = {*isa_.kernels,
                             *pool_->threads,
                             {codes_.data(), terms_.data()},
                             attention_,
                             moe_runner_,
                             delta_nets_,
                             samplers_,
                             {head_rows_.data(), most_inputs_, most_inputs_, threads()},
                             result.outputs.data()};
    for (size_t i = 0; i < ops_.size(); ++i) {
      result.interrupted = plan_->interrupt != nullptr && plan_->interrupt->load(std::memory_order_relaxed);
      if (result.interrupted) return;
      std::visit(runner, ops_[i]);
      if (costs_ != nullptr) ends_[i] = base::Clock::now();
    }
    if (costs_ != nullptr) add_costs(start);
  }

  Status profile(std::vector<OpCost>* costs) override {
    costs_ = costs;
    return {};
  }

  void read_row(Buffer buffer, int row, std::span<float> out) const override {
    std::ranges::copy(whole_row(buffer, row, out.size()), out.begin());
  }

  void write_row(Buffer buffer, int row, std::span<const float> values) override {
    std::ranges::copy(values, whole_row(buffer, row, values.size()).begin());
  }

 private:
  struct LoadingPool {
    base::ThreadPool* threads = nullptr;
    std::unique_lock<std::mutex> lock;  // if they are the shared ones
  };

  int threads() const { return pool_->threads->threads(); }

  // Quantising one matrix can take seconds, which no other model's step should wait for. So a model that loads beside
  // others does that on threads of its own, which end at its first step.
  Result<LoadingPool> loading_pool() {
    if (pool_.use_count() == 1) return LoadingPool{pool_->threads.get(), std::unique_lock(pool_->in_use)};
    if (!own_loading_pool_) {
      MISER_ASSIGN(own_loading_pool_, base::ThreadPool::start(threads()));
    }
    return LoadingPool{own_loading_pool_.get(), {}};
  }

  template <class Handle, class Things>
  static Handle keep(Things& things, typename Things::value_type thing) {
    things.push_back(std::move(thing));
    return static_cast<Handle>(things.size() - 1);
  }

  const PackedMatrix& at(Matrix matrix) const { return matrices_[static_cast<size_t>(matrix)]; }
  const std::vector<float>& at(Vector vector) const { return vectors_[static_cast<size_t>(vector)]; }
  const KvCache& at(KvLayer layer) const { return caches_[static_cast<size_t>(layer)]; }

  std::span<std::byte> page_of(PagedLayer layer, api::PageId page) const {
    if (const auto* const recurrent = std::get_if<StateLayer>(&layer)) {
      const StateStore& states = states_[static_cast<size_t>(*recurrent)];
      return {reinterpret_cast<std::byte*>(states.snapshot(page, 0)), static_cast<size_t>(states.bytes().snapshot)};
    }
    const KvCache& cache = at(std::get<KvLayer>(layer));
    const auto index = static_cast<int>(page);
    MISER_CHECK(index >= 0 && index < cache.shape.pages);
    return {cache.data + index * cache.page_bytes(), static_cast<size_t>(cache.page_bytes())};
  }

  FloatRows columns_of(Buffer buffer) const {
    const FloatRows& rows = buffers_[buffer.id];
    MISER_CHECK(buffer.offset + buffer.width <= rows.width);
    return {rows.data + buffer.offset, buffer.width, rows.stride, rows.capacity};
  }

  FloatRows at(Buffer buffer) const { return at(buffer, buffer.width); }
  FloatRows at(Buffer buffer, int width) const {
    const FloatRows rows = columns_of(buffer);
    MISER_CHECK(rows.width == width && row_count() <= rows.capacity);
    return rows;
  }

  FloatRows qkv_rows(Buffer qkv, const Attention& attention) const {
    const KvShape& shape = at(attention.cache).shape;
    return at(qkv, (attention.query_heads + (attention.shares_kv ? 0 : 2 * shape.kv_heads)) * shape.head_size);
  }

  std::span<float> whole_row(Buffer buffer, int row, size_t size) const {
    const FloatRows rows = columns_of(buffer);
    MISER_CHECK(row < rows.capacity && size <= static_cast<size_t>(rows.width));
    return {rows.row(row), size};
  }

  // The step's cosines and sines. There are two tables, since local and global layers alternate.
  const float* rope_table_for(const Rope& rope) {
    const int index = !table_ropes_[0] || table_ropes_[0] == rope ? 0 : 1;
    float* const table = rope_tables_.data() + index * rope_tables_.size() / 2;
    if (std::exchange(table_ropes_[index], rope) != rope) {
      enqueue(RopeTableOp{rows_, at(rope.frequencies), rope.magnitude, rope.pairs == Rope::Pairs::adjacent, table});
    }
    return table;
  }

  int row_count() const { return static_cast<int>(rows_.size()); }

  void enqueue(const Op& op) {
    if (!rows_.empty()) ops_.push_back(op);
  }

  Result<Matrix> pack(std::span<const WeightSource> parts, bool gated) {
    MISER_ASSIGN(const LoadingPool pool, loading_pool());
    MISER_ASSIGN(PackedMatrix matrix, PackedMatrix::pack(parts, gated, *isa_.kernels, weight_memory_, *pool.threads));
    most_inputs_ = std::max(most_inputs_, matrix.inputs());
    MISER_TRY(reserve_scratch());
    return keep<Matrix>(matrices_, std::move(matrix));
  }

  Status reserve_scratch() {
    all_rows_.reserve(most_rows_);
    output_rows_.reserve(most_rows_);
    const int64_t blocks = int64_t{most_rows_} * (most_inputs_ / kBlock);
    MISER_TRY(codes_.reserve(work_memory_, blocks * isa_.kernels->code_bytes));
    MISER_TRY(terms_.reserve(work_memory_, blocks));
    MISER_TRY(head_rows_.reserve(work_memory_, int64_t{threads()} * most_inputs_));
    MISER_TRY(rope_tables_.reserve(work_memory_, int64_t{most_rows_} * 4 * widest_head_.head_size));
    MISER_TRY(moe_runner_.reserve_routes(work_memory_, most_rows_, most_experts_));
    return attention_.reserve(work_memory_, widest_head_, most_rows_);
  }

  void multiply(Buffer in, Matrix weights, std::optional<Vector> bias, PanelStore::Mode mode, Buffer out,
                Activation activation = Activation::silu) {
    const PackedMatrix& matrix = at(weights);
    MISER_CHECK(matrix.gated() == (mode == PanelStore::Mode::gate) && in.id != out.id);
    MISER_CHECK(!bias || std::ssize(at(*bias)) == matrix.outputs());
    enqueue(LinearOp{&matrix,
                     {at(in, matrix.inputs()), row_count(), bias ? at(*bias).data() : nullptr, mode,
                      at(out, matrix.outputs()), activation}});
  }

  void add_costs(base::TimePoint start) {
    for (size_t i = 0; i < ops_.size(); ++i) {
      OpCost cost = cost_of(ops_[i]);
      cost.time = ends_[i] - (i == 0 ? start : ends_[i - 1]);
      add_cost(cost, *costs_);
    }
  }

  Isa isa_;
  std::shared_ptr<SharedPool> pool_;
  std::unique_ptr<base::ThreadPool> own_loading_pool_;
  base::Arena weight_memory_;  // in the order of loading, so that a prefetch past one matrix finds the next
  base::Arena work_memory_;
  base::Arena kv_memory_;

  std::deque<PackedMatrix> matrices_;
  std::deque<KvCache> caches_;
  std::deque<PackedExperts> experts_;
  std::deque<StateStore> states_;
  std::vector<std::vector<float>> vectors_;
  std::vector<FloatRows> buffers_;

  int most_rows_ = 0;
  int most_inputs_ = 0;
  int most_experts_ = 0;
  HeadPage widest_head_ = {};
  Scratch<int8_t> codes_;
  Scratch<BlockTerms> terms_;
  Scratch<float> rope_tables_;
  Scratch<float> head_rows_;  // [thread][input]
  PagedAttention attention_;
  MoeRunner moe_runner_;
  std::vector<DeltaNet> delta_nets_;
  std::vector<Sampler> samplers_;

  const api::StepPlan* plan_ = nullptr;
  std::vector<Row> all_rows_;
  std::vector<Row> output_rows_;
  std::span<const Row> rows_;  // one of the two
  std::vector<Op> ops_;
  std::array<std::optional<Rope>, 2> table_ropes_;  // what rope_tables_ will hold
  size_t output_count_ = 0;
  std::vector<int> head_panels_;

  std::vector<OpCost>* costs_ = nullptr;
  std::vector<base::TimePoint> ends_;  // of each op
};

}  // namespace

std::vector<std::string_view> usable_isas() {
  std::vector<std::string_view> names;
  for (const Isa& isa : built_isas()) {
    if (isa.usable) names.push_back(isa.name);
  }
  return names;
}

Result<std::unique_ptr<Backend>> make_cpu_backend(std::string_view isa, int threads) {
  MISER_ASSIGN(const Isa chosen, choose_isa(isa));
  MISER_ASSIGN(auto pool, shared_pool(threads));
  return std::make_unique<CpuBackend>(chosen, std::move(pool));
}

}  // namespace miser::compute
