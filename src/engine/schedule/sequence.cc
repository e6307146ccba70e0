#include "engine/schedule/sequence.h"

#include <tuple>
#include <utility>

namespace miser::schedule {

Sequence::Sequence(SequenceGroup& group, PoolingInput input, int index, int max_tokens)
    : group_(group),
      job_(group.job()),
      index_(index),
      second_segment_(input.second_segment),
      tokens_(std::move(input.tokens)),
      num_prompt_(static_cast<int>(tokens_.size())),
      num_tokens_(num_prompt_),
      num_unscored_(job_.sampling.prompt_logprobs >= 0 ? num_prompt_ - 1 : 0),
      max_length_(num_prompt_ + max_tokens) {}

int Sequence::common_prefix(const Sequence& other) const {
  if (job_.scope.empty() || job_.scope != other.job_.scope) return 0;
  const auto mine = first(num_prompt_ - 1 - num_unscored_);
  auto same = static_cast<int>(std::ranges::mismatch(mine, other.first(other.num_prompt_)).in1 - mine.begin());
  // Equal placeholder tokens may stand for different embedding rows.
  const auto key = [](const api::EmbeddingRows& rows) { return std::tuple(rows.first, rows.count, rows.digest); };
  const auto [own, theirs] = std::ranges::mismatch(job_.embeddings, other.job_.embeddings, {}, key, key);
  if (own != job_.embeddings.end()) same = std::min(same, own->first);
  if (theirs != other.job_.embeddings.end()) same = std::min(same, theirs->first);
  return same == std::ssize(mine) ? same : same / api::kPageTokens * api::kPageTokens;
}

void Sequence::expect_shared(int tokens, Sequence& earlier) {
  num_shared_ = tokens;
  if (earlier.num_shared_ < tokens) earlier.branch_point_ = tokens;
}

void Sequence::start(PageLease lease, int computed) {
  // Room for the whole reply is set aside only now, so a long queue costs no more than its prompts.
  tokens_.reserve(max_length_ - 1);
  lease_ = std::move(lease);
  num_computed_ = computed;
  running_ = true;
}

void Sequence::stop() {
  lease_.publish_all(first(num_computed_));
  lease_ = PageLease();
  num_computed_ = scheduled_end_ = num_shared_ = 0;
  draft.size = 0;
  running_ = false;
}

void Sequence::adopt_cached_prefix() {
  const int before = std::exchange(num_computed_, lease_.adopt(cacheable(), num_computed_, PageLease::Reuse::tokens));
  num_shared_ = num_computed_;
  if (was_scheduled_ && num_tokens_ == num_prompt_) num_cached_ += num_computed_ - before;
}

void Sequence::schedule_up_to(int end) {
  lease_.cover(end);
  scheduled_end_ = end;
}

void Sequence::schedule_draft_token() {
  tokens_.push_back(draft.tokens[num_drafts()]);
  schedule_up_to(scheduled_end_ + 1);
}

void Sequence::fill(api::SequenceStep& step) {
  if (!std::exchange(was_scheduled_, true)) num_cached_ = num_computed_;
  step.id = id();
  step.tokens = first(scheduled_end_);
  step.computed = num_computed_;
  step.outputs = outputs_up_to(scheduled_end_);
  step.given = std::span(tokens_).subspan(first_output() + 1, std::min(step.outputs, num_unscored_));
  step.prompt_tokens = num_prompt_;
  step.sampling = &job_.sampling;
  step.embeddings = job_.embeddings;
  step.second_segment = second_segment_;
  if (scheduled_end_ < num_tokens_) step.next = tokens_[scheduled_end_];
  lease_.expect_branch(branch_point_ / api::kPageTokens * api::kPageTokens);
  if (job_.prefill_only) lease_.expect_sequel(first_output());
  lease_.stage(step, num_tokens_, prefilling ? std::optional(num_tokens_) : std::nullopt);
}

// The step's pages stay with the sequence, and are written again.
void Sequence::roll_back() {
  tokens_.resize(num_tokens_);
  scheduled_end_ = num_computed_;
}

void Sequence::commit_rows() {
  num_computed_ = std::min(scheduled_end_, num_tokens_);
  lease_.note_computed(num_computed_);
  // A reply's pages are published only when it stops, so that decode steps allocate nothing.
  if (!prefilling) return;
  lease_.publish(first(num_computed_));
  if (num_computed_ == num_prompt_ && shares_last_page()) lease_.share_last_page(first(num_computed_));
}

void Sequence::commit_token(api::TokenId token) {
  draft.size = 0;
  if (is_next_draft(token)) {
    num_computed_ = ++num_tokens_;
  } else {
    tokens_.resize(num_tokens_++);
    tokens_.push_back(token);
  }
}

void Sequence::end_step() {
  scheduled_end_ = num_computed_;
  lease_.slide_to(num_computed_);
}

SequenceGroup::SequenceGroup(api::SequenceId own_id, Job own_job, int context) : id(own_id), job_(std::move(own_job)) {
  if (pools()) {
    for (const PoolingInput& input : job_.inputs) tokens_left_ += std::ssize(input.tokens);
    make_next();
  } else {
    const int max_tokens = std::min(job_.max_tokens, context - static_cast<int>(job_.prompt.size()));
    sequences.emplace_back(*this, PoolingInput{std::move(job_.prompt)}, num_made_++, max_tokens);
  }
}

// The vector takes the place of the one token that such a sequence would generate.
Sequence& SequenceGroup::make_next() {
  PoolingInput& input = job_.inputs[num_made_];
  tokens_left_ -= std::ssize(input.tokens);
  return sequences.emplace_back(*this, std::move(input), num_made_++, 1);
}

}  // namespace miser::schedule
