#include "engine/compute/cuda/cuda_backend.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "engine/compute/cuda/step_runner.h"

namespace miser::compute {
namespace cuda {
namespace {

constexpr int kRowAlignment = 32;  // in floats

Error lacking(std::string_view what) {
  return invalid("the CUDA back end has no {}; this model needs --device cpu", what);
}

std::string_view in_words(OptionalOp op) {
  using enum OptionalOp;
  switch (op) {
    case insert_embeddings:
      return "input embeddings";
    case add_rows:
      return "position embeddings";
    case layer_norm:
      return "layer norms";
    case hadamard:
      return "Hadamard transform";
    case gelu_linear:
      return "ungated MLP";
    case moe:
      return "experts";
    case delta_net:
      return "recurrent layers";
    case bidirectional_attention:
      return "bidirectional attention";
    case attention_soft_cap:
      return "cap on attention scores";
    case past_only_attention:
      return "attention for assistant models";
    case clustered_head:
      return "clustered output head";
    case page_transfer:
      break;
  }
  return {};
}

// Records a step's ops, joining those that one kernel can do, and runs them when it is finished.
class CudaBackend final : public Backend {
 public:
  CudaBackend(Gpu device, std::unique_ptr<base::ThreadPool> pool)
      : device_(std::move(device)), pool_(std::move(pool)) {}

  std::string name() const override { return fmt::format("cuda {}", device_.properties().name); }

  Status supports(OptionalOp op) const override {
    return op == OptionalOp::page_transfer ? Status() : lacking(in_words(op));
  }

  bool commits_lazily() const override { return false; }

  int64_t available_memory() const override {
    size_t free = 0;
    size_t total = 0;
    exit_unless(checked(cudaMemGetInfo(&free, &total), "cudaMemGetInfo"));
    return static_cast<int64_t>(free);
  }

  Result<Matrix> load_matrix(std::span<const WeightSource> parts) override { return load(parts, false); }

  Result<Matrix> load_gated(const WeightSource& gate, const WeightSource& up) override {
    MISER_CHECK(gate.tensor.rows == up.tensor.rows);
    return load(std::array{gate, up}, true);
  }

  // A failure is returned by the next call that can.
  Vector load_vector(std::span<const float> values) override {
    Memory& memory = vectors_.emplace_back();
    const auto bytes = static_cast<int64_t>(values.size_bytes());
    if (vector_status_.ok()) vector_status_ = memory.reserve(bytes);
    if (vector_status_.ok() && bytes > 0) vector_status_ = device_.upload(memory.data(), values.data(), bytes);
    return static_cast<Vector>(vectors_.size() - 1);
  }

  Result<Buffer> create_buffer(int max_rows, int width) override {
    const int64_t stride = padded(width, kRowAlignment);
    MISER_ASSIGN(float* const data, allocate<float>(stride * max_rows));
    sizes_.rows = std::max(sizes_.rows, max_rows);
    sizes_.buffer_floats = std::max(sizes_.buffer_floats, stride * max_rows);
    MISER_TRY(reserve());
    buffers_.push_back({data, stride, width, max_rows});
    return Buffer{static_cast<int>(buffers_.size()) - 1, 0, width};
  }

  Result<KvLayer> create_kv(const KvShape& shape) override {
    if (shape.type != KvType::f16) return failure(ErrorKind::usage, "the CUDA back end has only --kv f16");
    if (shape.head_size > kLargestHead) return lacking(fmt::format("heads of more than {} dimensions", kLargestHead));
    Pages pages = {nullptr, shape.kv_heads, shape.head_size, shape.group};
    MISER_ASSIGN(pages.data, allocate<uint16_t>(pages.page_elements() * shape.pages));
    sizes_.pages = std::max<int64_t>(sizes_.pages, shape.pages);
    MISER_TRY(reserve());
    caches_.push_back(pages);
    return static_cast<KvLayer>(caches_.size() - 1);
  }

  KvType default_kv() const override { return KvType::f16; }

  int64_t kv_page_bytes(const KvShape& shape) const override {
    return 2 * Pages{nullptr, shape.kv_heads, shape.head_size}.page_elements();
  }

  void copy_page(KvLayer layer, api::PageId from, api::PageId to) override {
    const std::span<std::byte> source = page_of(layer, from);
    exit_unless(device_.copy(page_of(layer, to).data(), source.data(), std::ssize(source)));
  }

  void export_page(PagedLayer layer, api::PageId page, std::span<std::byte> out) override {
    const std::lock_guard lock(transferring_);
    exit_unless(device_.transfer(out.data(), page_of(layer, page).data(), std::ssize(out), cudaMemcpyDeviceToHost));
  }

  void import_page(PagedLayer layer, api::PageId page, std::span<const std::byte> in) override {
    const std::lock_guard lock(transferring_);
    exit_unless(device_.transfer(page_of(layer, page).data(), in.data(), std::ssize(in), cudaMemcpyHostToDevice));
  }

  void begin(const api::StepPlan& plan) override {
    exit_unless(vector_status_);
    plan_ = &plan;
    ops_.clear();
    set_ = &runner_.head()->all;
    rows_ = outputs_ = next_stage_ = 0;
    for (const api::SequenceStep& sequence : plan.sequences) rows_ += sequence.rows(), outputs_ += sequence.outputs;
  }

  void embed(Matrix table, Buffer out) override {
    MISER_CHECK(at(table).runs.size() == 1);
    ops_.emplace_back(Embed{set_, at(table).runs[0].weights, at(out, at(table).inputs())});
  }

  void rms_norm(Buffer in, Norm norm, Buffer out) override {
    const Normalize op = {set_, at(in), at(norm), at(out, in.width)};
    MISER_CHECK(in.width % op.norm.size == 0);
    Add* const add = last<Add>();
    if (add != nullptr && add->sum == op.in && op.norm.size == in.width && add->then.set == nullptr) {
      add->then = op;
    } else {
      ops_.emplace_back(op);
    }
  }

  void add(Buffer in, std::optional<Norm> norm, Buffer sum) override {
    MISER_CHECK(!norm || at(norm).size == in.width);
    ops_.emplace_back(Add{set_, at(in), at(norm), at(sum, in.width)});
  }

  void scale(Buffer values, float factor) override { ops_.emplace_back(Scale{set_, at(values), factor}); }

  void gate(Buffer gates, Activation activation, Buffer in, Buffer out) override {
    ops_.emplace_back(Gate{set_, at(gates, gates.width == 1 ? 1 : in.width), activation, at(in), at(out, in.width)});
  }

  void linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer out) override {
    multiply(in, weights, bias, Store::assign, out);
  }

  void add_linear(Buffer in, Matrix weights, std::optional<Vector> bias, Buffer sum) override {
    multiply(in, weights, bias, Store::add, sum);
  }

  void gated_linear(Buffer in, Matrix gate_and_up, Activation activation, Buffer out) override {
    multiply(in, gate_and_up, std::nullopt, Store::gate, out, activation);
  }

  void rotate_and_store(Buffer qkv, const Attention& attention) override {
    const Memory& frequencies = at(attention.rope.frequencies);
    MISER_CHECK(2 * floats_in(frequencies) <= at(attention.cache).head_size);
    ops_.emplace_back(Rotate{set_, heads_of(qkv, attention), at(attention.cache), attention.query_heads,
                             at(attention.query_norm), at(attention.key_norm), at(attention.value_norm),
                             frequencies.data<float>(), floats_in(frequencies), attention.rope.magnitude,
                             attention.rope.pairs == Rope::Pairs::adjacent});
  }

  void attend(Buffer qkv, const Attention& attention, Buffer out) override {
    const Pages& pages = at(attention.cache);
    ops_.emplace_back(Attend{set_, heads_of(qkv, attention), pages, attention.query_heads, attention.scale,
                             attention.window, at(out, attention.query_heads * pages.head_size)});
  }

  void keep_output_rows(std::initializer_list<Buffer> buffers) override {
    set_ = &runner_.head()->outputs;
    for (const Buffer buffer : buffers) ops_.emplace_back(KeepRows{set_, at(buffer)});
    rows_ = outputs_;
  }

  void sample(Buffer logits, int tokens, float cap) override {
    MISER_CHECK(rows_ == outputs_ && tokens <= logits.width);
    ops_.emplace_back(Sample{runner_.head(), at(logits.first(tokens)), cap});
  }

  void finish(api::StepResult& result) override { exit_unless(runner_.run(*plan_, ops_, costs_, result)); }

  Status profile(std::vector<OpCost>* costs) override {
    costs_ = costs;
    return {};
  }

  void read_row(Buffer buffer, int row, std::span<float> out) const override {
    exit_unless(device_.download(out.data(), row_of(buffer, row, out.size()), std::ssize(out) * 4));
  }

  void write_row(Buffer buffer, int row, std::span<const float> values) override {
    exit_unless(device_.upload(row_of(buffer, row, values.size()), values.data(), std::ssize(values) * 4));
  }

 private:
  static int floats_in(const Memory& memory) { return static_cast<int>(memory.size() / 4); }

  const DeviceMatrix& at(Matrix matrix) const { return matrices_[static_cast<size_t>(matrix)]; }
  const Memory& at(Vector vector) const { return vectors_[static_cast<size_t>(vector)]; }
  const Pages& at(KvLayer layer) const { return caches_[static_cast<size_t>(layer)]; }

  std::span<std::byte> page_of(PagedLayer layer, api::PageId page) const {
    const Pages& pages = at(std::get<KvLayer>(layer));
    const int64_t elements = pages.page_elements();
    return std::as_writable_bytes(std::span(pages.data + static_cast<int>(page) * elements, elements));
  }

  NormWeights at(const std::optional<Norm>& norm) const {
    if (!norm) return {};
    return {at(norm->weight).data<float>(), floats_in(at(norm->weight)), norm->epsilon};
  }

  Columns at(Buffer buffer) const { return at(buffer, buffer.width); }
  Columns at(Buffer buffer, int width) const {
    const Columns& all = buffers_[buffer.id];
    MISER_CHECK(buffer.width == width && buffer.offset + width <= all.width && rows_ <= all.capacity);
    return {all.data + buffer.offset, all.stride, width, all.capacity};
  }

  float* row_of(Buffer buffer, int row, size_t size) const {
    const Columns& all = buffers_[buffer.id];
    MISER_CHECK(row < all.capacity && buffer.offset + static_cast<int>(size) <= all.width);
    return all.data + row * all.stride + buffer.offset;
  }

  Columns heads_of(Buffer qkv, const Attention& attention) const {
    const Pages& pages = at(attention.cache);
    MISER_CHECK(!attention.bidirectional && attention.soft_cap == 0);
    return at(qkv, (attention.query_heads + (attention.shares_kv ? 0 : 2 * pages.heads)) * pages.head_size);
  }

  template <class T>
  Result<T*> allocate(int64_t count) {
    MISER_TRY(memory_.emplace_back().reserve(count * int64_t{sizeof(T)}));
    return memory_.back().data<T>();
  }

  Status reserve() {
    MISER_TRY(vector_status_);
    return runner_.reserve(sizes_);
  }

  Result<Matrix> load(std::span<const WeightSource> parts, bool gated) {
    MISER_ASSIGN(DeviceMatrix matrix, DeviceMatrix::load(parts, gated, device_, *pool_));
    sizes_.inputs = std::max(sizes_.inputs, matrix.inputs());
    for (const DeviceMatrix::Run& run : matrix.runs) {
      const int64_t rows = run.weights.format.is_float() ? 0 : std::min(padded(run.rows, kTileRows), kExpandedRows);
      sizes_.expanded_weights = std::max(sizes_.expanded_weights, rows * padded(matrix.inputs(), kStripColumns));
    }
    MISER_TRY(reserve());
    matrices_.push_back(std::move(matrix));
    return static_cast<Matrix>(matrices_.size() - 1);
  }

  // The op just before, if it is of that kind and for the same rows.
  template <class Kind>
  Kind* last() {
    Kind* const op = ops_.empty() ? nullptr : std::get_if<Kind>(&ops_.back());
    return op != nullptr && op->set == set_ ? op : nullptr;
  }

  // Has the op before write its results in 16 bits as well, if they are `in` and it can.
  bool stage_on_the_way(const Columns& in, const Staged& staged) {
    const auto offer = [&](auto* op) {
      if (op == nullptr || op->out != in || in.width != staged.stride) return false;
      op->staged = staged;
      return true;
    };
    Add* const add = last<Add>();
    Linear* const product = last<Linear>();
    return offer(last<Normalize>()) || offer(last<Attend>()) || offer(last<Gate>()) ||
           (add != nullptr && offer(&add->then)) || (product != nullptr && product->matrix->gated && offer(product));
  }

  void multiply(Buffer in, Matrix weights, std::optional<Vector> bias, Store store, Buffer out,
                Activation activation = Activation::silu) {
    const DeviceMatrix& matrix = at(weights);
    MISER_CHECK(matrix.gated == (store == Store::gate) && in.id != out.id);
    MISER_CHECK(!bias || floats_in(at(*bias)) == matrix.outputs);
    const Columns inputs = at(in, matrix.inputs());
    const Staged staged = {runner_.stage(next_stage_ ^= 1), padded(in.width, kStagedRun),
                           matrix.runs[0].weights.format.coding == Coding::f16};
    const bool is_staged = stage_on_the_way(inputs, staged);
    ops_.emplace_back(Linear{set_, &matrix, inputs, staged, is_staged, bias ? at(*bias).data<float>() : nullptr, store,
                             activation, at(out, matrix.outputs)});
  }

  Gpu device_;
  std::mutex transferring_;
  std::unique_ptr<base::ThreadPool> pool_;
  std::deque<DeviceMatrix> matrices_;
  std::vector<Memory> vectors_;
  Status vector_status_;
  std::vector<Memory> memory_;  // of buffers and pages
  std::vector<Columns> buffers_;
  std::vector<Pages> caches_;
  Sizes sizes_;
  StepRunner runner_{device_};

  const api::StepPlan* plan_ = nullptr;
  std::vector<Op> ops_;
  const RowSet* set_ = nullptr;
  int rows_ = 0;  // in that set
  int outputs_ = 0;
  int next_stage_ = 0;
  std::vector<OpCost>* costs_ = nullptr;
};

}  // namespace
}  // namespace cuda

Result<std::unique_ptr<Backend>> make_cuda_backend(int threads) {
  MISER_ASSIGN(cuda::Gpu device, cuda::Gpu::open());
  MISER_ASSIGN(auto pool, base::ThreadPool::start(threads));
  return std::make_unique<cuda::CudaBackend>(std::move(device), std::move(pool));
}

}  // namespace miser::compute
