#include "engine/compute/cpu/delta_net.h"

#include <array>
#include <cmath>

namespace miser::compute {

Result<StateStore> StateStore::create(const StateShape& shape, int slots, int snapshots, base::Arena& arena) {
  StateStore store = {shape, slots, snapshots};
  MISER_ASSIGN(store.slot_data, arena.allocate<float>(store.bytes().slot / sizeof(float) * slots));
  MISER_ASSIGN(store.snapshot_data, arena.allocate<float>(store.bytes().snapshot / sizeof(float) * snapshots));
  return store;
}

StateBytes StateStore::bytes() const {
  const int64_t unit = int64_t{sizeof(float)} * shape.key_heads;
  return {unit * part_size(ring_rows()), unit * part_size(past_rows())};
}

float* StateStore::slot(int index, int key_head) const {
  MISER_CHECK(index >= 0 && index < slots);
  return slot_data + (int64_t{index} * shape.key_heads + key_head) * part_size(ring_rows());
}

float* StateStore::snapshot(api::PageId id, int key_head) const {
  const auto index = static_cast<int64_t>(id);
  MISER_CHECK(index >= 0 && index < snapshots);
  return snapshot_data + (index * shape.key_heads + key_head) * part_size(past_rows());
}

class DeltaNet::Task {
 public:
  Task(const DeltaNet& own, const DeltaNetOp& op, const api::SequenceStep& sequence, int first_row, int head)
      : own_(own),
        kernels_(*own.kernels_),
        op_(op),
        store_(*op.states),
        shape_(store_.shape),
        sequence_(sequence),
        first_row_(first_row),
        head_(head),
        row_size_(store_.row_size()),
        slot_(store_.slot(sequence.state.slot, head)),
        matrices_(slot_) {}

  // Goes in stretches that end with a page, where a snapshot is due, or where the draft tokens begin.
  void run() {
    const auto end = static_cast<int>(sequence_.tokens.size());
    const int sure = end - sequence_.state.drafted;
    int at = sequence_.computed - sequence_.state.replayed;
    MISER_CHECK(at >= 0 && at <= sure &&
                std::max(sequence_.state.drafted, sequence_.state.replayed) <= api::kMaxDraftTokens);
    restore(at);
    while (at < end) {
      if (at == sure)
        matrices_ = std::copy_n(slot_, store_.matrices_size(), own_.drafted_.data()) - store_.matrices_size();
      int count = std::min(at < sure ? sure - at : end - at, api::kPageTokens - at % api::kPageTokens);
      for (const api::Snapshot& due : sequence_.state.saves) {
        if (due.position > at) count = std::min(count, due.position - at);
      }
      for (int i = 0; i < count; ++i) gather(at + i, at + i >= sure - store_.past_rows(), input(i));
      for (int i = 0; i < count; ++i) convolve(i);
      for (int member = 0; member < shape_.group(); ++member) advance(member, at, count);
      at += count;
      std::copy_n(input(count - store_.past_rows()), store_.past_rows() * row_size_, own_.inputs_.data());
      save(at);
    }
  }

 private:
  float* ring(int position) const { return slot_ + store_.part_size(position % store_.ring_rows()); }
  float* input(int index) const { return own_.inputs_.data() + (store_.past_rows() + index) * row_size_; }
  float* mixed(int index) const { return own_.mixed_.data() + index * row_size_; }
  int64_t row_of(int position) const { return first_row_ + position - sequence_.computed; }
  int values_at(int member) const { return 2 * shape_.key_size + member * shape_.value_size; }

  // Calls visit(where in the op's input, where in a row of ours, size) for the query, the key and each value.
  template <class Visit>
  void for_each_piece(const Visit& visit) const {
    visit(head_ * shape_.key_size, 0, shape_.key_size);
    visit(shape_.key_width() + head_ * shape_.key_size, shape_.key_size, shape_.key_size);
    for (int member = 0; member < shape_.group(); ++member) {
      visit(2 * shape_.key_width() + shape_.value_head(head_, member) * shape_.value_size, values_at(member),
            shape_.value_size);
    }
  }

  void restore(int position) {
    const int past = store_.past_rows();
    if (sequence_.state.origin != api::PageId::none) {
      const float* const snapshot = store_.snapshot(sequence_.state.origin, head_);
      std::copy_n(snapshot, store_.matrices_size(), slot_);
      for (int i = std::max(0, past - position); i < past; ++i)
        std::copy_n(snapshot + store_.part_size(i), row_size_, ring(position - past + i));
    }
    if (sequence_.computed == 0) std::fill_n(slot_, store_.matrices_size(), 0.0F);
    for (int i = -past; i < 0; ++i) {
      position + i < 0 ? std::fill_n(input(i), row_size_, 0.0F) : std::copy_n(ring(position + i), row_size_, input(i));
    }
  }

  void gather(int position, bool is_kept, float* row) const {
    if (position < sequence_.computed) return void(std::copy_n(ring(position), row_size_, row));
    const float* const given = op_.in.row(row_of(position));
    for_each_piece([&](int from, int to, int size) { std::copy_n(given + from, size, row + to); });
    const float* const gates = given + shape_.convolved_width() + shape_.value_width();
    for (int i = 0; i < 2 * shape_.group(); ++i) {
      row[values_at(shape_.group()) + i] =
          gates[i / shape_.group() * shape_.value_heads + shape_.value_head(head_, i % shape_.group())];
    }
    if (is_kept) std::copy_n(row, row_size_, ring(position));
  }

  void convolve(int index) {
    for_each_piece([&](int from, int to, int size) {
      kernels_.convolve(input(index - store_.past_rows()) + to, row_size_, op_.convolution + from,
                        shape_.convolved_width(), shape_.taps, size, mixed(index) + to);
    });
    const int size = shape_.key_size;
    const auto set_length = [&](float* head, float length) {
      scale_row(head, size, length / std::sqrt(kernels_.dot(head, head, size) + GatedDeltaNet::kLengthEpsilon), head);
    };
    set_length(mixed(index), 1 / std::sqrt(static_cast<float>(size)));
    set_length(mixed(index) + size, 1);
    terms_[index].overlap = kernels_.dot(mixed(index), mixed(index) + size, size);
  }

  void advance(int member, int position, int count) {
    constexpr float kLeastLogDecay = -40;  // below it, entries would become slow subnormals
    const int head = shape_.value_head(head_, member);
    for (int i = 0; i < count; ++i) {
      const float* const gates = input(i) + values_at(shape_.group()) + member;
      const float a = gates[shape_.group()] + op_.biases[head];
      const float log_decay = op_.rates[head] * (std::max(a, 0.0F) + std::log1p(std::exp(-std::abs(a))));
      terms_[i].decay = log_decay < kLeastLogDecay ? 0 : std::exp(log_decay);
      terms_[i].strength = 1 / (1 + std::exp(-gates[0]));
    }
    const int size = shape_.value_size;
    kernels_.delta({matrices_ + member * store_.matrix_size(), shape_.key_size, size, count, mixed(0),
                    mixed(0) + shape_.key_size, mixed(0) + values_at(member), row_size_, terms_.data()});
    for (int i = std::max(0, sequence_.computed - position); i < count; ++i) {
      float* const result = mixed(i) + values_at(member);
      const int64_t row = row_of(position + i);
      const int column = head * size;
      kernels_.rms_norm(result, op_.norm, size, op_.epsilon, result);
      kernels_.gate(op_.in.row(row) + shape_.convolved_width() + column, Activation::silu, result, size,
                    op_.out.row(row) + column);
    }
  }

  void save(int position) const {
    for (const api::Snapshot& wanted : sequence_.state.saves) {
      if (wanted.id == api::PageId::none || wanted.position != position) continue;
      float* const rows = std::copy_n(matrices_, store_.matrices_size(), store_.snapshot(wanted.id, head_));
      std::copy_n(own_.inputs_.data(), store_.past_rows() * row_size_, rows);
    }
  }

  const DeltaNet& own_;
  const Kernels& kernels_;
  const DeltaNetOp& op_;
  const StateStore& store_;
  const StateShape& shape_;
  const api::SequenceStep& sequence_;
  int first_row_;
  int head_;
  int64_t row_size_;
  float* slot_;
  float* matrices_;  // the slot's, or once the draft tokens begin a copy
  std::array<DeltaTerms, api::kPageTokens> terms_;
};

Status DeltaNet::reserve(base::Arena& arena, const StateStore& states) {
  MISER_TRY(inputs_.reserve(arena, (states.past_rows() + api::kPageTokens) * states.row_size()));
  MISER_TRY(mixed_.reserve(arena, api::kPageTokens * states.row_size()));
  return drafted_.reserve(arena, states.matrices_size());
}

// By head and then by sequence, so that a long prompt among streams is spread over the threads.
void DeltaNet::run(const DeltaNetOp& op, std::span<const DeltaNet> by_thread, base::ThreadPool& pool) {
  const std::vector<api::SequenceStep>& sequences = op.plan->sequences;
  const int64_t count = std::ssize(sequences);
  pool.parallel_for(op.states->shape.key_heads * count, [&](int64_t item, int thread) {
    int first_row = 0;
    for (int64_t i = 0; i < item % count; ++i) first_row += sequences[i].rows();
    Task(by_thread[thread], op, sequences[item % count], first_row, static_cast<int>(item / count)).run();
  });
}

}  // namespace miser::compute
