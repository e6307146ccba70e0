#include "engine/model/stack.h"

#include <algorithm>
#include <map>

#include "engine/model/draft/draft_stack.h"
#include "engine/model/network.h"

namespace miser::model {
namespace {

Status load_weights(const Network& network, Loader loader) {
  for (Block* block : network.blocks()) {
    MISER_TRY(block->load(loader));
    for (Parameter* parameter : block->parameters()) {
      parameter->parts = std::vector<weights::Tensor>();
      parameter->storage = nullptr;
    }
  }
  return {};
}

}  // namespace

struct Stack::Loaded {
  Network network;
  std::vector<Block*> blocks;
  std::vector<Needs> needs;  // these two: by block, and then by block of the drafter
  std::vector<Step> steps;
  Buffers buffers;
  std::optional<DraftStack> drafter;

  // What a page consists of, for each group and for snapshots.
  struct PagePart {
    compute::PagedLayer layer;
    int64_t bytes = 0;
  };
  std::array<std::vector<PagePart>, api::kSnapshots + 1> page_parts;

  // For whole sequences, whose keys and values last only for their step.
  std::vector<api::PageId> scratch_pages;
  api::StepPlan paged_plan;
};

Stack::Stack(std::unique_ptr<compute::Backend> backend)
    : backend_(std::move(backend)), loaded_(std::make_unique<Loaded>()) {}

Stack::~Stack() = default;

void Stack::run(const api::StepPlan& plan, api::StepResult& result) {
  check(plan);
  copy_pages(plan);
  backend_->begin(limits_.whole_sequences ? with_scratch_pages(plan) : plan);
  const size_t head = loaded_->blocks.size() - 1;
  for (size_t i = 0; i < head; ++i) loaded_->blocks[i]->run(loaded_->steps[i]);
  if (loaded_->drafter) loaded_->drafter->keep_hidden_states(loaded_->buffers.residual);
  loaded_->blocks[head]->run(loaded_->steps[head]);
  backend_->finish(result);
  result.hidden_states.clear();
  result.pooled.clear();
  if (result.interrupted) return;
  read_hidden_states(plan, result);
  loaded_->network.head->collect(loaded_->steps[head], plan, result);
  if (loaded_->drafter) loaded_->drafter->follow(plan, result);
}

void Stack::copy_pages(const api::StepPlan& plan) {
  for (const api::SequenceStep& sequence : plan.sequences) {
    for (int group = 0; group < api::kMaxPageGroups; ++group) {
      if (sequence.copied[group] == api::PageId::none) continue;
      const api::PageId own = sequence.pages[group][sequence.computed / api::kPageTokens];
      for (const auto& [layer, bytes] : loaded_->page_parts[group])
        backend_->copy_page(std::get<compute::KvLayer>(layer), sequence.copied[group], own);
    }
  }
}

int64_t Stack::page_bytes(int group) const {
  int64_t total = 0;
  for (const auto& [layer, bytes] : loaded_->page_parts[group]) total += bytes;
  return total;
}

void Stack::export_page(int group, api::PageId page, std::span<std::byte> bytes) {
  MISER_CHECK(std::ssize(bytes) == page_bytes(group));
  for (const auto& [layer, size] : loaded_->page_parts[group]) {
    backend_->export_page(layer, page, bytes.first(size));
    bytes = bytes.subspan(size);
  }
}

void Stack::import_page(int group, api::PageId page, std::span<const std::byte> bytes) {
  MISER_CHECK(std::ssize(bytes) == page_bytes(group));
  for (const auto& [layer, size] : loaded_->page_parts[group]) {
    backend_->import_page(layer, page, bytes.first(size));
    bytes = bytes.subspan(size);
  }
}

void Stack::check(const api::StepPlan& plan) const {
  int rows = 0;
  int outputs = 0;
  for (const api::SequenceStep& sequence : plan.sequences) {
    MISER_CHECK(std::ssize(sequence.tokens) <= limits_.context && sequence.outputs <= sequence.rows());
    MISER_CHECK(!limits_.whole_sequences || (sequence.computed == 0 && sequence.outputs > 0));
    for (const api::TokenId token : sequence.tokens.subspan(sequence.computed)) {
      MISER_CHECK(token >= 0 && token < limits_.vocabulary);
    }
    for (const api::EmbeddingRows& given : sequence.embeddings) {
      MISER_CHECK(limits_.takes_embeddings && std::ssize(given.values) == int64_t{given.count} * limits_.hidden_size);
    }
    rows += sequence.rows();
    outputs += sequence.outputs;
  }
  MISER_CHECK(rows <= limits_.step_tokens && outputs <= limits_.step_outputs);
}

const api::StepPlan& Stack::with_scratch_pages(const api::StepPlan& plan) {
  loaded_->paged_plan = plan;
  std::span<const api::PageId> free = loaded_->scratch_pages;
  for (int slot = 0; api::SequenceStep & sequence : loaded_->paged_plan.sequences) {
    sequence.pages[0] = free.first(api::pages_for(sequence.rows()));
    sequence.state = {.slot = slot++};
    free = free.subspan(sequence.pages[0].size());
  }
  return loaded_->paged_plan;
}

void Stack::read_hidden_states(const api::StepPlan& plan, api::StepResult& result) const {
  const compute::Buffer hidden = loaded_->network.head->hidden_states(loaded_->buffers);
  int end = 0;  // of the sequence's rows in the buffer
  for (const api::SequenceStep& sequence : plan.sequences) {
    end += limits_.whole_sequences ? sequence.rows() : sequence.outputs;
    for (int row = end - sequence.outputs; sequence.hidden_states && row < end; ++row) {
      result.hidden_states.resize(result.hidden_states.size() + limits_.hidden_size);
      backend_->read_row(hidden, row, std::span(result.hidden_states).last(limits_.hidden_size));
    }
  }
}

void Stack::read_logits(int output, std::span<float> logits) const {
  MISER_CHECK(limits_.generates() && output >= 0 && output < limits_.step_outputs);
  MISER_CHECK(std::ssize(logits) == limits_.vocabulary);
  backend_->read_row(loaded_->network.head->logits(), output, logits);
}

api::DraftLayers* Stack::draft_layers() { return loaded_->drafter ? &*loaded_->drafter : nullptr; }

void Stack::read_draft_logits(int output, std::span<float> logits) const {
  MISER_CHECK(loaded_->drafter && output >= 0 && output < limits_.step_outputs);
  backend_->read_row(loaded_->network.drafter->head->logits(), output, logits);
}

Status Stack::load_blocks(Network network) {
  loaded_->network = std::move(network);
  loaded_->blocks = loaded_->network.blocks();
  const Network* const drafter = loaded_->network.drafter.get();
  std::vector<Block*> all = loaded_->blocks;
  if (drafter != nullptr) std::ranges::copy(drafter->blocks(), std::back_inserter(all));
  for (const Block* block : all) {
    for (const compute::OptionalOp op : loaded_->needs.emplace_back(block->needs()).ops)
      MISER_TRY(backend_->supports(op));
  }
  MISER_TRY(load_weights(loaded_->network, loaded_->network.loader(*backend_)));
  if (drafter == nullptr) return {};
  Loader loader = drafter->loader(*backend_);
  loader.embedding = loaded_->network.head->output_matrix()->as_matrix;  // a draft head is tied to the model's
  return load_weights(*drafter, loader);
}

std::span<const Needs> Stack::needs() const { return loaded_->needs; }

bool Stack::needs_whole_sequences() const { return std::ranges::any_of(needs(), &Needs::whole_sequences); }

Status Stack::allocate(api::ExecutorLimits limits, compute::KvType kv) {
  limits_ = std::move(limits);
  limits_.hidden_size = loaded_->network.config.width;
  limits_.takes_embeddings = backend_->supports(compute::OptionalOp::insert_embeddings).ok();
  limits_.whole_sequences = needs_whole_sequences();
  if (backend_->supports(compute::OptionalOp::page_transfer).ok()) limits_.page_memory = this;
  if (limits_.whole_sequences) {
    // Each sequence may leave its last page almost empty.
    const int pages = limits_.step_tokens / api::kPageTokens + limits_.step_outputs;
    for (int page = 0; page < pages; ++page) loaded_->scratch_pages.push_back(api::PageId{page});
  }
  MISER_TRY(create_caches(kv));
  MISER_ASSIGN(loaded_->buffers, Buffers::create(*backend_, limits_.hidden_size, needs(), limits_.step_tokens));
  if (loaded_->network.drafter) {
    const size_t first = loaded_->blocks.size();
    MISER_TRY(loaded_->drafter.emplace(*backend_, loaded_->network)
                  .allocate(limits_, needs().subspan(first), std::span(loaded_->steps).subspan(first)));
  }
  return loaded_->network.head->allocate(*backend_, limits_);
}

Status Stack::create_caches(compute::KvType kv) {
  const bool whole = limits_.whole_sequences;
  // A scratch cache is free again once its layer has attended, unless a later layer reads it too.
  const bool reuses_caches =
      whole && std::ranges::none_of(needs(), [](const Needs& each) { return each.kv && each.kv->source; });
  std::map<std::pair<int, int>, compute::KvLayer> by_shape;
  std::map<int, compute::KvLayer> by_layer;
  size_t last_to_store = 0;
  for (const Needs& each : needs()) {
    if (each.state || each.stores_kv()) last_to_store = loaded_->steps.size();
    Step& step = loaded_->steps.emplace_back(Step{*backend_, loaded_->buffers});
    if (each.state) {
      const int slots = whole ? limits_.step_outputs : limits_.states;
      MISER_ASSIGN(step.state, backend_->create_states(*each.state, slots, limits_.snapshots));
      loaded_->page_parts[api::kSnapshots].push_back({step.state, backend_->state_bytes(*each.state).snapshot});
    }
    if (!each.kv) continue;
    const std::pair shape(each.kv->heads, each.kv->head_size);
    if (each.kv->source) {
      step.kv = by_layer.at(*each.kv->source);
    } else if (reuses_caches && by_shape.contains(shape)) {
      step.kv = by_shape[shape];
    } else {
      const compute::KvShape paged = kv_shape(*each.kv, kv);
      MISER_ASSIGN(step.kv, backend_->create_kv(paged));
      loaded_->page_parts[paged.group].push_back({step.kv, backend_->kv_page_bytes(paged)});
      by_layer[each.kv->layer] = by_shape[shape] = step.kv;
    }
  }
  loaded_->steps[last_to_store].is_last_to_store = !whole;
  return {};
}

compute::KvShape Stack::kv_shape(const KvNeed& need, compute::KvType type) const {
  compute::KvShape shape = {.kv_heads = need.heads, .head_size = need.head_size, .type = type};
  if (limits_.whole_sequences) {
    shape.pages = static_cast<int>(loaded_->scratch_pages.size());
    return shape;
  }
  const auto group = std::ranges::find(limits_.page_groups, need.window, &api::PageGroup::window);
  MISER_CHECK(group != limits_.page_groups.end());
  shape.group = static_cast<int>(group - limits_.page_groups.begin());
  shape.pages = group->pages;
  return shape;
}

}  // namespace miser::model
