#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/api/step.h"
#include "core/api/tier.h"
#include "core/base/time.h"
#include "engine/schedule/kv/page_lease.h"
#include "engine/schedule/options.h"

namespace miser::schedule {

// One text for a model that pools, such as an embedder or a reranker.
struct PoolingInput {
  std::vector<api::TokenId> tokens;
  int second_segment = std::numeric_limits<int>::max();  // as in api::SequenceStep
};

// What the scheduler is asked for: one reply to generate, or one vector for each of a request's inputs.
struct Job {
  std::vector<api::TokenId> prompt;
  int max_tokens = 1;
  api::Sampling sampling;

  // The engine's own jobs have this tenant. They take no place in the queue.
  static constexpr int kOwn = -1;

  int tenant = 0;
  api::Tier tier = api::Tier::standard;
  std::string scope;       // jobs with the same scope share the prefix cache; empty for no caching
  std::string disk_scope;  // the same for the cache on disk, where it must also hold after a restart
  base::TimePoint received;
  base::Seconds deadline = kNoLimit;  // for its first token, or its last vector
  bool may_stop = true;               // false if it cannot sample a stop token
  bool prefill_only = false;          // its token is not wanted: it fills the prefix cache for a later prompt
  bool further_choice = false;        // of the job added just before, whose admission covers this one
  int tenant_open = 0;                // its tenant's open sequences on arrival, also those not in the scheduler yet

  std::vector<api::EmbeddingRows> embeddings;    // in place of some of the prompt's tokens, by position
  std::shared_ptr<const void> embedding_memory;  // keeps their values alive
  std::vector<PoolingInput> inputs;              // in place of the prompt, if the model pools
};

// Tokens that may come next. A step verifies as many of them as are worth their rows.
struct Draft {
  int size = 0;
  std::array<api::TokenId, api::kMaxDraftTokens> tokens{};
  std::array<float, api::kMaxDraftTokens> chances{};  // that the token and all before it are accepted
};

class SequenceGroup;

// One run of tokens, and how far the model has got with it. Only this class changes the counters.
//
//   0          num_computed()        num_tokens()       scheduled_end()
//   | in the KV cache | to compute         | draft tokens     |
//
// A sequence is waiting (`prefilling` only), in prefill (`prefilling` and running()) or in decode (running() only).
// In decode, only its last token is not computed. Preemption takes it back to waiting, with the tokens that it has.
class Sequence {
 public:
  Sequence(SequenceGroup& group, PoolingInput input, int index, int max_tokens);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  SequenceGroup& group() const { return group_; }
  const Job& job() const { return job_; }
  api::SequenceId id() const;
  int index() const { return index_; }  // among its job's inputs
  bool flex() const { return job_.tier == api::Tier::flex; }
  base::Standing standing() const;
  bool outranks(const Sequence& other) const { return standing().outranks(other.standing()); }

  int num_prompt() const { return num_prompt_; }
  int num_tokens() const { return num_tokens_; }  // the prompt's and the reply's, without draft tokens
  int num_computed() const { return num_computed_; }
  int num_drafts() const { return static_cast<int>(tokens_.size()) - num_tokens_; }  // in the current step
  int scheduled_end() const { return scheduled_end_; }                               // of the current step's rows
  int max_length() const { return max_length_; }  // it ends with this many tokens, of which the last is never computed
  int num_cached() const { return num_cached_; }  // prompt tokens that come from the prefix cache
  int num_shared() const { return num_shared_; }  // the same, once the prompts before it in the queue are prefilled
  std::span<const api::TokenId> first(int count) const { return std::span(tokens_).first(count); }

  // The position of the first row whose output it needs. The tokens before that may come from the prefix cache.
  int first_output() const { return num_tokens_ - 1 - num_unscored_; }
  std::span<const api::TokenId> cacheable() const { return first(first_output()); }
  int outputs_up_to(int end) const { return std::max(0, end - first_output()); }

  // The length of the whole pages that its prompt has in common with `other`'s, or all that it could take from the
  // cache if `other` has that much.
  int common_prefix(const Sequence& other) const;
  // Whether its prompt's last page is published as soon as it is computed, for a later prompt that needs it.
  bool shares_last_page() const { return branch_point_ > num_prompt_ / api::kPageTokens * api::kPageTokens; }

  bool running() const { return running_; }  // it has a slot and a lease
  const PageLease& lease() const { return lease_; }

  // On arrival: what the prefix cache has now, and what a prompt that is `earlier` in the queue will add to it.
  void expect_cached(int tokens) { num_cached_ = num_shared_ = tokens; }
  void expect_shared(int tokens, Sequence& earlier);

  // Starts with a lease that holds `computed` positions.
  void start(PageLease lease, int computed);
  // Gives up its pages, which stay in the prefix cache until they are evicted.
  void stop();

  // Planning a step, in this order.
  void adopt_cached_prefix();  // skips what others have computed since it started
  void schedule_up_to(int end);
  void schedule_draft_token();
  void fill(api::SequenceStep& step);

  // After the step has run, either roll_back(), or the others in this order.
  void roll_back();
  void limit_drafts(int most) { tokens_.resize(num_tokens_ + std::min(most, num_drafts())); }
  void commit_rows();
  void commit_prompt_score() { --num_unscored_; }
  bool is_next_draft(api::TokenId token) const { return num_drafts() > 0 && tokens_[num_tokens_] == token; }
  void commit_token(api::TokenId token);  // it accepts the next draft token if that is the same, or else drops all
  void end_step();

  Draft draft;
  bool prefilling = false;  // it is in the PrefillQueue
  bool paused = false;      // it is left out of steps, while something that it needs is made elsewhere
  int protected_until = 0;  // after being preempted for its size, it keeps running up to this position

  base::Seconds gap_target = kNoLimit;          // between two of its tokens
  base::Seconds first_token_target = kNoLimit;  // after its arrival
  base::Seconds yields_for{};  // after its arrival: prompts that are due before then may pass it in the queue

 private:
  SequenceGroup& group_;
  const Job& job_;
  int index_;
  int second_segment_;
  std::vector<api::TokenId> tokens_;  // during a step, its draft tokens too
  int num_prompt_;
  int num_tokens_;
  int num_unscored_;  // the prompt's last so many tokens still need their log-probabilities
  int max_length_;
  int num_computed_ = 0;
  int scheduled_end_ = 0;
  int num_cached_ = 0;
  int num_shared_ = 0;
  int branch_point_ = 0;  // a later prompt expects to take this many tokens from this one
  bool running_ = false;
  bool was_scheduled_ = false;
  PageLease lease_;
};

// A job and its sequences. A job that generates has one. A job that pools has one for each input, made only when the
// one before it is scheduled, so a request of thousands of texts is a single entry of the queue.
class SequenceGroup {
 public:
  // Makes the first sequence.
  SequenceGroup(api::SequenceId own_id, Job own_job, int context);
  SequenceGroup(const SequenceGroup&) = delete;
  SequenceGroup& operator=(const SequenceGroup&) = delete;

  const Job& job() const { return job_; }
  bool pools() const { return !job_.inputs.empty(); }
  int size() const { return pools() ? static_cast<int>(job_.inputs.size()) : 1; }
  bool started() const { return first_step != base::TimePoint::max(); }

  // The inputs that have no sequence yet.
  int inputs_left() const { return size() - num_made_; }
  int64_t tokens_left() const { return tokens_left_; }
  Sequence& make_next();

  const api::SequenceId id;
  std::list<Sequence> sequences;                        // those that have not ended
  base::TimePoint first_step = base::TimePoint::max();  // when it started
  const int* tenant_open = nullptr;                     // the RunningSet's count

 private:
  Job job_;  // its tokens move to the sequences
  int num_made_ = 0;
  int64_t tokens_left_ = 0;
};

inline api::SequenceId Sequence::id() const { return group_.id; }

inline base::Standing Sequence::standing() const {
  return {api::owner_of(job_.tier, job_.tenant), std::max(*group_.tenant_open, job_.tenant_open)};
}

}  // namespace miser::schedule
