#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/api/encoding.h"
#include "core/api/event.h"
#include "core/api/request.h"
#include "core/api/tensors.h"

namespace miser::api {

// What a model can be asked to do. A new kind adds its input here and its output to Event; policies that have no rule
// for it pass it through.
using Task = std::variant<Request, Encoding, Inference>;

// Called on any thread, one event at a time, perhaps before submit() returns. It must not block or destroy the Ticket.
using Sink = std::function<void(Event)>;

// Destroying a Ticket cancels its request, if that still runs. The sink is not called after that.
class [[nodiscard]] Ticket {
 public:
  Ticket() = default;
  explicit Ticket(std::function<void()> cancel) : cancel_(std::move(cancel)) {}
  Ticket(Ticket&& other) noexcept;
  Ticket& operator=(Ticket&& other) noexcept;
  ~Ticket();

 private:
  std::function<void()> cancel_;
};

// What an encoder yields.
struct Head {
  int dimensions = 0;               // of an embedding; 0 for a classifier
  std::vector<std::string> labels;  // of a classifier; a reranker has one
  bool independent = false;         // each label has a probability of its own
  bool cuts_start = false;          // an input that is cut keeps its end, unless its request says otherwise

  bool operator==(const Head&) const = default;
};

// What all the upstreams of a model can do.
struct Features {
  std::string task;  // as /v1/models spells it; empty if they do not say
  bool cache_salt = false;
  bool ignore_eos = false;
  bool tokenize = false;
  std::string server;  // their kind, such as "vllm", or "local"; empty if it is unknown, a hosted API or not one kind

  bool operator==(const Features&) const = default;
};

struct ModelCard {
  std::string name;
  int context_tokens = 0;
  std::string fingerprint;           // changes with the weights, and with all else that decides a reply
  bool greedy = false;               // when a request gives no temperature
  std::optional<Head> encoder;       // absent for a model that generates
  std::optional<Signature> tensors;  // likewise
  std::optional<Features> remote;    // if a gateway routes it

  bool generates() const { return !encoder && !tensors; }
};

struct WorkerLoad {
  std::string name;
  std::string region;
  bool up = false;
  int open = 0;
  base::Duration round_trip{};
  int64_t requests = 0;  // this and `failures` count from the start
  int64_t failures = 0;
};

struct Load {
  int running = 0;  // sequences
  int waiting = 0;
  int64_t kv_pages_used = 0;
  int64_t kv_pages = 0;
  bool stalled = false;         // there is work, but no step has ended for far too long
  int64_t kv_pages_cached = 0;  // hold the prefix cache, and can be evicted at any time

  // Since the start.
  int64_t preemptions = 0;
  int64_t steps = 0;
  base::Duration busy{};
  int64_t summaries = 0;  // of dropped turns
  int64_t summaries_failed = 0;
  int64_t disk_pages_read = 0;  // these three: of the prefix cache on disk
  int64_t disk_pages_written = 0;
  int64_t disk_faults = 0;

  bool unloaded = false;  // until its next request
  bool failed = false;    // it cannot be loaded

  // Of a gateway's model.
  std::vector<WorkerLoad> workers;
  int64_t retries = 0;
  int64_t hedges = 0;
};

// The prompt that a model would get.
struct Rendering {
  std::string prompt;
  std::optional<ContextReport> context;
  std::vector<std::string> warnings;
};

struct TokenizeOptions {
  bool add_special = false;   // the tokens that a completion's prompt gets, such as BOS
  bool parse_special = true;  // false: a control token's spelling is text
  bool with_pieces = false;
};

struct Tokenized {
  std::vector<TokenId> ids;
  std::vector<std::string> pieces;  // each token's bytes, if asked for
};

// How a model reads text. Each call takes time in proportion to its input, so keep them off an I/O thread.
class TokenizerService {
 public:
  virtual ~TokenizerService() = default;

  virtual Result<Tokenized> tokenize(const Prompt& prompt, TokenizeOptions options) const = 0;
  virtual Result<std::string> detokenize(std::span<const TokenId> tokens) const = 0;
  // The request's prompt must be a Chat.
  virtual Result<Rendering> apply_template(const Envelope& envelope, const Request& request) const = 0;
};

// For a model that has no tokenizer in this process. Every call returns the same error.
class NoTokenizer final : public TokenizerService {
 public:
  explicit NoTokenizer(Error why) : why_(std::move(why)) {}

  Result<Tokenized> tokenize(const Prompt&, TokenizeOptions) const override { return why_; }
  Result<std::string> detokenize(std::span<const TokenId>) const override { return why_; }
  Result<Rendering> apply_template(const Envelope&, const Request&) const override { return why_; }

 private:
  Error why_;
};

// Something that answers tasks: a local model, a pool of upstreams, or a policy around either. Safe to call from any
// thread. Only refresh_card() may block.
class Service {
 public:
  virtual ~Service() = default;

  virtual const ModelCard& card() const = 0;
  virtual Load load() const = 0;
  // A task of a kind that the model cannot do is refused with wrong_model().
  virtual Ticket submit(Envelope envelope, Task task, Sink sink) = 0;
  virtual const TokenizerService& tokenizer() const = 0;

  // A model whose files were replaced gets a new card; a reference to an earlier one stays good. This brings the card
  // up to date, and is false if that takes a load and `may_block` is not set.
  virtual bool refresh_card(bool /*may_block*/) const { return true; }
  // False if the upstream's model that wrote a stored reply has since left, or may have been replaced.
  virtual bool still_serves(const ServedBy& /*by*/, base::Duration /*age*/) const { return true; }
};

// Ends a task that has not been accepted.
Ticket refuse(const Sink& sink, Error error);

// As the reply's usage would count them, or an estimate for a remote model. It tokenizes, so it takes time.
Result<int> count_tokens(const Service& model, const Chat& chat);

// Roughly how much there is to read in a task. Stops counting at `enough`, so it is quick on any input.
size_t task_bytes(const Task& task, size_t enough);

// What a reply gives as its system_fingerprint.
std::string reply_fingerprint(const ModelCard& card, const ServedBy* by);

// In OpenAI's words, which agents look for. `tokens` is 0 if they were not counted.
Error context_overflow(int tokens, int limit, std::string_view field);

// The error for a task that this kind of model cannot do.
Error wrong_model(const ModelCard& card);

}  // namespace miser::api
