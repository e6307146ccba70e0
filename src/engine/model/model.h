#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/api/service.h"
#include "core/base/memory_promise.h"
#include "core/base/result.h"
#include "engine/model/stack.h"
#include "engine/weights/checkpoint.h"

namespace miser::model {

class Fields;

struct Options {
  std::optional<weights::TensorType> quant;  // for unquantised matrices; without it they run as stored
  std::optional<compute::KvType> kv;         // without it, the back end's default
  std::optional<int> context;                // without it, the model's own or as much as the KV memory holds
  std::optional<int64_t> kv_memory;  // bytes; without it, `kv_share` of what is unclaimed once the weights are loaded
  double kv_share = 0.5;
  std::optional<int64_t> snapshot_memory;  // the part of it for snapshots of recurrent state; without it, a share
  int max_sequences = 64;  // no more pages are set aside than this many full contexts use, and a few for the cache
  int step_tokens = 512;
  int step_outputs = 64;          // a model that pools takes `max_sequences` instead
  std::optional<int> vocabulary;  // how many tokens the tokenizer knows; without it, the embedding's rows
  int spare_tokens = 0;           // how many of the last of them are control tokens, which may lack a row
  bool draft_layers = false;      // also load the checkpoint's layer for multi-token prediction, if it has one
  const weights::Checkpoint* assistant = nullptr;  // or else this model, to draft from its keys and values
};

// What the model's makers recommend.
struct GenerationConfig {
  api::Sampling sampling;                 // neutral where they say nothing
  std::vector<api::TokenId> stop_tokens;  // sorted, each once; the tokenizer may know more
};

struct Description {
  std::string family;    // such as "llama"
  std::string numerics;  // such as "q8_0 weights, f16 KV, cpu avx2"
  int64_t parameters = 0;
  std::vector<std::string> notes;  // lines for the log: where the model does not run quite as asked, and why
  GenerationConfig generation;
  int64_t kv_bytes_per_position = 0;  // over all layers
  int64_t kv_bytes = 0;               // the most that pages and recurrent state take
  std::optional<api::Head> head;      // of a model that pools
};

// Whether the model embeds or classifies texts, and so generates none. It reads no weights.
bool pools(const weights::Checkpoint& checkpoint);
// Whether it keeps keys and values from step to step, and so needs a share of the KV memory.
bool has_kv_cache(const weights::Checkpoint& checkpoint);

// Whether it runs only as the draft layers of another model, as Options::assistant.
bool is_assistant(const weights::Checkpoint& checkpoint);

// A checkpoint of any family as a Stack on a back end, with its share of the memory.
class Model final : public Stack {
 public:
  // The model keeps nothing of the checkpoint. For a model that pools, a context beyond its own is no error.
  static Result<std::unique_ptr<Model>> load(const weights::Checkpoint& checkpoint,
                                             std::unique_ptr<compute::Backend> backend, const Options& options);

  const Description& description() const { return description_; }

 private:
  using Stack::Stack;
  Status build(const weights::Checkpoint& checkpoint, Options options);
  Status budget_pages(const Options& options, compute::KvType kv, api::ExecutorLimits& limits);

  Description description_;
  std::optional<base::MemoryPromise> kv_promise_;
};

// Sets the description's generation. A stop token outside `vocabulary` is left out, with a note.
Status read_generation(const weights::Checkpoint& checkpoint, Fields& config, int vocabulary, Description& description);

}  // namespace miser::model
