#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "core/api/token.h"

// The plain data that passes between the scheduler and whatever runs the model.
namespace miser::api {

enum class SequenceId : uint64_t {};
enum class PageId : int32_t { none = -1 };

inline constexpr int kPageTokens = 32;
inline constexpr int kMaxPageGroups = 2;
// Snapshots of recurrent state are kept as one more group of pages.
inline constexpr int kSnapshots = kMaxPageGroups;

constexpr int pages_for(int64_t tokens) { return static_cast<int>((tokens + kPageTokens - 1) / kPageTokens); }

// Applied in this order: penalties, bias and bans, temperature, top-k, top-p, min-p.
struct Sampling {
  float temperature = 1;  // 0 takes the most likely token, the lowest id among equals
  int top_k = 0;          // 0 is off
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;                          // on tokens in the prompt or the reply
  float presence_penalty = 0;                            // on tokens in the reply
  float frequency_penalty = 0;                           // likewise
  int penalty_window = std::numeric_limits<int>::max();  // the penalties see only the last so many tokens
  uint64_t seed = 0;  // a draw depends on this and on the position, and on nothing else
  std::vector<TokenBias> logit_bias;
  std::vector<TokenId> banned;
  int top_logprobs = -1;     // -1: no log-probabilities; 0: only the sampled token's
  int prompt_logprobs = -1;  // likewise, for the prompt's own tokens
  int position_offset = 0;   // added to the position of a draw, so that an excerpt draws as its whole text does
};

// Bit t % 64 of word t / 64 says whether token t may be sampled. It acts with the bans. nullptr allows all.
using TokenMask = const uint64_t*;

inline constexpr int kMaxDraftTokens = 16;

// A copy of the recurrent layers' state after `position` tokens. Its ids are apart from pages'.
struct Snapshot {
  PageId id = PageId::none;
  int position = 0;
};

// A recurrent state cannot be rolled back, so it takes in only tokens that are certain. Its slot keeps the inputs of
// the draft tokens that follow, and a later step replays those that were accepted.
struct StateUse {
  int slot = 0;                   // the sequence's own. It is cleared when nothing is computed yet
  PageId origin = PageId::none;   // a snapshot at `computed`, with which the slot starts
  int replayed = 0;               // the last so many computed tokens are not in the state yet
  int drafted = 0;                // the last so many of all tokens, up to kMaxDraftTokens, are to stay out of it
  std::array<Snapshot, 3> saves;  // to be written, at positions that the state takes in during this step
};

// Input embeddings for a run of positions, such as an image's, in place of the embeddings of the tokens there. They
// mean what transformers' `inputs_embeds` mean. The positions still hold token ids, which are placeholders.
struct EmbeddingRows {
  int first = 0;                  // the position of the first row
  int count = 0;                  // of rows
  std::span<const float> values;  // [count][ExecutorLimits::hidden_size]
  uint64_t digest = 0;            // of the values. The prefix cache keys on it, beside the placeholders
};

// One sequence's part of a step. The spans stay valid until the step is committed.
struct SequenceStep {
  SequenceId id{};
  std::span<const TokenId> tokens;  // the whole sequence, up to the end of this step
  int computed = 0;                 // how many of them have their keys and values stored; the rest run now
  // A model that generates samples a token after each of the last `outputs` tokens. A model that pools yields one
  // vector if this is above 0, which says that the sequence ends here.
  int outputs = 0;
  int prompt_tokens = 0;
  const Sampling* sampling = nullptr;  // needed if a token is sampled
  // For each group of layers, entry i holds positions from i * kPageTokens. Pages behind a window may be `none`.
  std::array<std::span<const PageId>, kMaxPageGroups> pages;
  std::span<const TokenMask> masks;  // for each output, or empty
  StateUse state;                    // if the model has recurrent layers
  std::span<const TokenId> given;    // the first outputs sample nothing, and score these tokens of the prompt
  // For drafts only. To read less of the output head, a back end may treat tokens that are not in it as impossible.
  TokenMask shortlist = nullptr;

  std::span<const EmbeddingRows> embeddings;             // by position. They may reach beyond this step's rows
  int second_segment = std::numeric_limits<int>::max();  // the position where a pair's second text starts
  bool hidden_states = false;                            // also yield the final hidden state of each output's token
  TokenId next = 0;  // the one after `tokens`, if the last of those is no output. Draft layers read it
  // For each group, a page of which the one that holds position `computed` first becomes a copy.
  std::array<PageId, kMaxPageGroups> copied = {PageId::none, PageId::none};

  int rows() const { return static_cast<int>(tokens.size()) - computed; }
};

struct StepPlan {
  std::vector<SequenceStep> sequences;
  // Once another thread sets this, an executor may leave the step unfinished. Never given with recurrent layers.
  const std::atomic<bool>* interrupt = nullptr;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

struct Sampled {
  static constexpr TokenId kFailed = -1;  // the logits were not finite

  TokenLogprob chosen;
  int top_count = 0;
  std::array<TokenLogprob, kMaxTopLogprobs> top;
  int rank = 0;  // of a given token: one more than the number of likelier ones
};

// Each list is in the plan's order.
struct StepResult {
  std::vector<Sampled> outputs;      // empty if the model pools
  bool interrupted = false;          // then the lists, and the keys and values of the step's rows, mean nothing
  std::vector<float> pooled;         // [sequence with outputs][ExecutorLimits::pooled_size]
  std::vector<float> hidden_states;  // [output of a sequence that asks for them][ExecutorLimits::hidden_size]
};

// Layers that share a page table. Each group has its own page ids, from 0.
struct PageGroup {
  int pages = 0;
  int window = 0;       // a token attends to this many positions, its own included; 0 for all
  int least_pages = 0;  // with which one sequence reaches the end of the context; these stay usable whatever happens
};

// The bytes of pages and snapshots, over all the layers of a group. Any thread may use it, also during a step, as long
// as that step does not write a page that is read here, nor use one that is written here.
class PageMemory {
 public:
  virtual int64_t page_bytes(int group) const = 0;
  virtual void export_page(int group, PageId page, std::span<std::byte> bytes) = 0;
  virtual void import_page(int group, PageId page, std::span<const std::byte> bytes) = 0;

 protected:
  ~PageMemory() = default;
};

struct ExecutorLimits {
  int vocabulary = 0;
  int context = 0;       // tokens in one sequence
  int step_tokens = 0;   // rows in one step
  int step_outputs = 0;  // the sum of the sequences' `outputs` in one step
  std::vector<PageGroup> page_groups;
  int states = 0;  // slots for recurrent state; 0 if the model has none
  int snapshots = 0;
  double expert_share = 0;  // of a layer's experts that one token uses; 0 if the model has none
  // How many more pages of every group the memory has room for now, if other processes may take it. Reads files.
  std::function<int64_t()> spare_pages;
  PageMemory* page_memory = nullptr;  // null if pages cannot leave the device

  int hidden_size = 0;            // of an embedding row and of a hidden state
  int pooled_size = 0;            // an embedding's dimensions or a classifier's labels; 0 if the model generates
  bool takes_embeddings = false;  // SequenceStep::embeddings
  // As with bidirectional attention, every sequence runs whole in one step, with nothing computed and at least one
  // output. Nothing outlives the step, so there are no page groups, and `step_tokens` is at least the context.
  bool whole_sequences = false;

  bool generates() const { return pooled_size == 0; }
};

// Runs steps, on one thread at a time.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual const ExecutorLimits& limits() const = 0;
  virtual void run(const StepPlan& plan, StepResult& result) = 0;
};

}  // namespace miser::api
