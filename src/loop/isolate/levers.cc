#include "loop/isolate/levers.h"

#include <fmt/core.h>

#include <array>

namespace miser::isolate {
namespace {

struct ServerSetting {
  std::string_view lever;
  std::string_view server;
  std::string_view format;
};

// A lever that a server always pulls, or has no setting for, is absent.
constexpr std::array kServerSettings = std::to_array<ServerSetting>({
    {"more_slots", "miser", "--max-sequences {}"},
    {"more_slots", "llama.cpp", "--parallel {}"},
    {"more_slots", "vllm", "--max-num-seqs {}"},
    {"more_slots", "sglang", "--max-running-requests {}"},
    {"more_slots", "ollama", "OLLAMA_NUM_PARALLEL={}"},
    {"more_slots", "tgi", "--max-batch-size {}"},

    {"prompt_chunk", "miser", "--slo {1}"},
    {"prompt_chunk", "llama.cpp", "--batch-size {0} --ubatch-size {0}"},
    {"prompt_chunk", "vllm", "--max-num-batched-tokens {}"},
    {"prompt_chunk", "sglang", "--chunked-prefill-size {} --enable-mixed-chunk"},
    {"prompt_chunk", "ollama", "PARAMETER num_batch {}"},
    {"prompt_chunk", "tgi", "--max-batch-prefill-tokens {}"},

    {"larger_batches", "miser", "--max-batch ROWS"},

    {"prefix_cache", "llama.cpp", "--cache-prompt --cache-reuse 256"},
    {"prefix_cache", "vllm", "--enable-prefix-caching"},

    {"kv_memory", "miser", "--kv q8"},
    {"kv_memory", "llama.cpp", "--cache-type-k q8_0 --cache-type-v q8_0"},
    {"kv_memory", "vllm", "--kv-cache-dtype fp8"},
    {"kv_memory", "sglang", "--kv-cache-dtype fp8_e5m2"},
    {"kv_memory", "ollama", "OLLAMA_KV_CACHE_TYPE=q8_0"},

    {"trim_history", "miser", "--prompt-budget TOKENS"},
    {"trim_documents", "miser", "--keep-documents N"},
    {"shorter_replies", "miser", "--output-cap TOKENS"},

    {"quantize", "miser", "--quant q4_k"},
    {"quantize", "vllm", "--quantization fp8"},
    {"quantize", "sglang", "--quantization fp8"},
    {"quantize", "tgi", "--quantize eetq"},

    {"speculate", "miser", "--draft SMALL_MODEL"},
    {"speculate", "llama.cpp", "--spec-type ngram-mod"},
    {"speculate", "vllm", R"(--speculative-config '{{"method": "ngram", "num_speculative_tokens": 4}}')"},
    {"speculate", "sglang", "--speculative-algorithm NGRAM"},
    {"speculate", "tgi", "--speculate 3"},

    {"less_reasoning", "llama.cpp", "--reasoning-budget 0"},

    {"keep_warm", "llama.cpp", "--sleep-idle-seconds -1 --mlock"},
    {"keep_warm", "ollama", "OLLAMA_KEEP_ALIVE=-1"},
    {"warm_up", "llama.cpp", "--warmup --mlock"},

    {"longer_queue", "miser", "--max-queue {}"},
    {"longer_queue", "sglang", "--max-queued-requests {}"},
    {"longer_queue", "ollama", "OLLAMA_MAX_QUEUE={}"},
    {"longer_queue", "tgi", "--max-concurrent-requests {}"},

    {"reuse_connections", "miser", "--keep-alive 600"},
});

}  // namespace

std::string setting_for(std::string_view lever, std::string_view server, int value, std::string_view limit) {
  if (lever == "fewer_slots") lever = "more_slots";
  for (const ServerSetting& setting : kServerSettings) {
    if (setting.lever == lever && setting.server == server)
      return fmt::format(fmt::runtime(setting.format), value, limit);
  }
  return "";
}

}  // namespace miser::isolate
