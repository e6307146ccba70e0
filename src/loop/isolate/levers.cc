#include "loop/isolate/levers.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/base/result.h"

namespace miser::isolate {
namespace {

using enum Cause;

constexpr ServerFlags kSlotFlags = {.miser = "--max-sequences {}",
                                    .llama_cpp = "--parallel {} --kv-unified",
                                    .vllm = "--max-num-seqs {}",
                                    .sglang = "--max-running-requests {}",
                                    .ollama = "OLLAMA_NUM_PARALLEL={}",
                                    .tgi = "--max-batch-size {}"};

// Without --kv-unified, llama-server divides its context among the slots.
constexpr ServerFlags kSlotCaveats = {.llama_cpp = "The slots share --ctx-size, which must hold all their requests.",
                                      .vllm = "--max-num-batched-tokens must be at least as large.",
                                      .ollama = "Each slot takes the memory of a whole context."};

constexpr std::string_view kNotQuantisedYet = "The checkpoint must not be quantised already.";

// The values with which a server refuses to start.
struct Bounds {
  std::string_view lever;
  std::string_view server;
  int least = 1;
  int most = std::numeric_limits<int>::max();
};
constexpr std::array kBounds = {
    Bounds{.lever = "more_slots", .server = "llama.cpp", .most = 256},
    Bounds{.lever = "more_slots", .server = "miser", .most = 1024},
    Bounds{.lever = "longer_queue", .server = "miser", .most = 1 << 16},
    Bounds{.lever = "prompt_chunk", .server = "sglang", .least = 64},  // the page size of several back ends
};

const std::vector<Lever> kLevers = {
    // The path to the server.
    {.id = "lighter_client"},
    {.id = "reuse_connections", .flags = {.miser = "--keep-alive 600"}},
    {.id = "move_closer", .tradeoff = Tradeoff::resources},
    {.id = "stop_buffering"},
    {.id = "shorten_stage"},
    {.id = "shorten_application"},
    {.id = "stream"},
    {.tuning_id = "balance", .causes = {prefill, queue, batching, network, application, jitter}},
    {.id = "hedge",
     .tuning_id = "hedge",
     .causes = {prefill, queue, batching, network, application, cold_start, jitter},
     .at_gateway = true},
    {.id = "raise_rate_limit", .tradeoff = Tradeoff::resources},
    {.id = "end_freezes"},
    {.id = "look_inside"},
    {.id = "fix_connections"},
    {.id = "fix_errors"},

    // Cold starts.
    {.id = "keep_warm",
     .tuning_id = "keep_warm",
     .causes = {cold_start},
     .flags = {.llama_cpp = "--sleep-idle-seconds -1", .ollama = "OLLAMA_KEEP_ALIVE=-1"}},
    {.id = "warm_up", .flags = {.llama_cpp = "--warmup"}},
    {.tuning_id = "warm_prompts", .causes = {prefill, queue, cold_start}},

    // Capacity and scheduling.
    {.id = "more_slots",
     .tuning_id = "max_sequences",
     .causes = {queue, decode, batching},
     .flags = kSlotFlags,
     .caveats = kSlotCaveats},
    {.id = "fewer_slots", .flags = kSlotFlags},
    {.id = "kv_memory",
     .flags = {.miser = "--kv q8",
               .llama_cpp = "--cache-type-k q8_0 --cache-type-v q8_0",
               .vllm = "--kv-cache-dtype fp8",
               .sglang = "--kv-cache-dtype fp8_e5m2",
               .ollama = "OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q8_0"},
     .caveats = {.llama_cpp = "It needs flash attention, which is on by default where it works.",
                 .vllm = "The GPU and the attention back end must support FP8.",
                 .sglang = "The GPU and the attention back end must support FP8."}},
    {.id = "add_replica", .tradeoff = Tradeoff::resources},
    {.id = "separate_prefill", .tradeoff = Tradeoff::resources},
    {.id = "longer_queue",
     .tuning_id = "no_refusals",
     .causes = {errors},
     .flags = {.miser = "--max-queue {}",
               .sglang = "--max-queued-requests {}",
               .ollama = "OLLAMA_MAX_QUEUE={}",
               .tgi = "--max-concurrent-requests {}"}},
    // vLLM does not start if --max-num-batched-tokens is below --max-num-seqs, or below the tokens of one image.
    {.id = "prompt_chunk",
     .tuning_id = "step_budget",
     .causes = {batching, queue},
     .flags = {.miser = "--slo {1}",
               .llama_cpp = "--batch-size {0} --ubatch-size {0}",
               .vllm = "--long-prefill-token-threshold {}",
               .sglang = "--chunked-prefill-size {} --enable-mixed-chunk",
               .ollama = "PARAMETER num_batch {}",
               .tgi = "--max-batch-prefill-tokens {}"},
     .caveats = {.vllm = "A hybrid Mamba model with prefix caching needs at least its block size.",
                 .sglang = "The size must be a multiple of --page-size. With speculative decoding, leave out "
                           "--enable-mixed-chunk.",
                 .ollama = "It goes into the Modelfile.",
                 .tgi = "Do so only if its log says \"Using prefill chunking = True\"."}},
    {.tuning_id = "step_tokens", .causes = {batching, prefill, queue}},
    {.tuning_id = "priority_share", .causes = {queue}},
    {.tuning_id = "deadlines", .causes = {queue}},

    // Work that need not be repeated.
    {.id = "prefix_cache",
     .tuning_id = "prefix_cache",
     .causes = {prefill, queue, cold_start},
     .flags = {.llama_cpp = "--cache-prompt", .vllm = "--enable-prefix-caching"}},
    {.id = "disk_cache", .tradeoff = Tradeoff::resources, .flags = {.miser = "--cache-dir FOLDER"}},
    {.id = "prefill_ahead"},
    {.id = "stable_prefix"},
    {.tuning_id = "response_cache", .causes = {prefill, queue, decode}},
    {.id = "speculate",
     .tuning_id = "speculation",
     .causes = {decode, queue},
     .flags = {.miser = "--draft SMALL_MODEL",
               .llama_cpp = "--spec-type ngram-mod",
               .vllm = R"(--speculative-config '{{"method": "ngram", "num_speculative_tokens": 4}}')",
               .sglang = "--speculative-algorithm NGRAM",
               .tgi = "--speculate 3"},
     .caveats = {.sglang = "It cannot be combined with --enable-mixed-chunk.",
                 .tgi = "It turns prefill chunking off, so --max-batch-prefill-tokens must hold the longest prompt."}},
    {.tuning_id = "draft_model", .causes = {decode}},

    // Shorter prompts and replies.
    {.id = "trim_tools", .tradeoff = Tradeoff::content, .at_gateway = true},
    {.id = "trim_system", .tradeoff = Tradeoff::content, .at_gateway = true},
    {.id = "trim_history",
     .tuning_id = "prompt_budget",
     .tradeoff = Tradeoff::content,
     .causes = {prefill, queue},
     .at_gateway = true,
     .flags = {.miser = "--prompt-budget TOKENS"}},
    {.id = "trim_documents",
     .tuning_id = "keep_documents",
     .tradeoff = Tradeoff::content,
     .causes = {prefill, queue},
     .at_gateway = true,
     .flags = {.miser = "--keep-documents N"}},
    {.id = "trim_question", .tradeoff = Tradeoff::content, .at_gateway = true},
    {.tuning_id = "drop_repeats", .tradeoff = Tradeoff::content, .causes = {prefill, queue}},
    {.id = "shorter_replies",
     .tuning_id = "output_cap",
     .tradeoff = Tradeoff::content,
     .causes = {decode, queue},
     .at_gateway = true,
     .flags = {.miser = "--output-cap TOKENS"}},
    {.id = "less_reasoning", .tradeoff = Tradeoff::content, .flags = {.llama_cpp = "--reasoning-budget 0"}},
    // The requests that a cascade passes on to the large model look like jitter.
    {.tuning_id = "cascade", .tradeoff = Tradeoff::content, .causes = {prefill, queue, decode, jitter}},

    // A cheaper model.
    {.tuning_id = "kv_precision", .tradeoff = Tradeoff::precision, .causes = {decode}},
    {.id = "quantize",
     .tuning_id = "quantize",
     .tradeoff = Tradeoff::precision,
     .causes = {decode},
     .flags = {.miser = "--quant q4_k",
               .vllm = "--quantization fp8_per_tensor",
               .sglang = "--quantization fp8",
               .tgi = "--quantize eetq"},
     .caveats = {.miser = kNotQuantisedYet,
                 .vllm = "The checkpoint must not be quantised already. Older versions call the method fp8.",
                 .sglang = kNotQuantisedYet,
                 .tgi = kNotQuantisedYet}},
    {.id = "smaller_model", .tuning_id = "smaller_model", .tradeoff = Tradeoff::precision, .causes = {decode}},

    // ONNX models.
    {.id = "larger_batches",
     .tuning_id = "max_batch",
     .causes = {queue, batching},
     .flags = {.miser = "--max-batch ROWS"}},
    {.tuning_id = "batch_window", .causes = {prefill, queue, batching, network, application, cold_start}},
    {.tuning_id = "threads", .causes = {prefill, queue, batching, network, application}},
    {.id = "quantize_graph", .tradeoff = Tradeoff::precision},
    {.id = "smaller_inputs", .tradeoff = Tradeoff::content},
};

const Lever& find_lever(std::string_view id, std::string_view Lever::* member) {
  const auto found = std::ranges::find(kLevers, id, member);
  MISER_CHECK(found != kLevers.end());
  return *found;
}

}  // namespace

const Lever& advised_lever(std::string_view id) { return find_lever(id, &Lever::id); }
const Lever& tuned_lever(std::string_view tuning_id) { return find_lever(tuning_id, &Lever::tuning_id); }

std::span<const Lever> all_levers() { return kLevers; }

std::string_view model_server(const run::Endpoint& endpoint) {
  return endpoint.upstream ? *endpoint.upstream : endpoint.server;
}

std::string_view ServerFlags::of(std::string_view server) const {
  for (const auto& [kind, text] : {std::pair{"miser", miser},
                                   {"llama.cpp", llama_cpp},
                                   {"vllm", vllm},
                                   {"sglang", sglang},
                                   {"ollama", ollama},
                                   {"tgi", tgi}}) {
    if (server == kind) return text;
  }
  return {};
}

std::string Lever::flag_for(std::string_view server, int value, std::string_view limit) const {
  for (const Bounds& bounds : kBounds) {
    if (bounds.lever == id && bounds.server == server) value = std::clamp(value, bounds.least, bounds.most);
  }
  return fmt::format(fmt::runtime(flags.of(server)), value, limit);
}

Action Lever::action_for(const run::Endpoint& endpoint, std::string advice, int value, std::string_view limit) const {
  // The connections that were measured are those to the gateway.
  const bool is_upstreams = endpoint.upstream && !at_gateway && id != "reuse_connections" && flags != ServerFlags();
  const std::string_view server = is_upstreams ? model_server(endpoint) : endpoint.server;
  if (is_upstreams) {
    const bool is_known = !kSlotFlags.of(server).empty();
    advice += fmt::format(" Do this on the gateway's upstream{}{}.", is_known ? ", " : "", is_known ? server : "");
  }
  if (const std::string_view caveat = caveats.of(server); !caveat.empty()) advice += fmt::format(" {}", caveat);
  return {.lever = std::string(id), .advice = std::move(advice), .setting = flag_for(server, value, limit)};
}

}  // namespace miser::isolate
