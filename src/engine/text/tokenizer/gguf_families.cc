#include "engine/text/tokenizer/gguf_families.h"

#include "engine/text/tokenizer/pre_tokenizer.h"
#include "engine/text/tokenizer/quote.h"

namespace miser::text::tokenizer {
namespace {

constexpr std::string_view kLlama3 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                                     R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                                     R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kTekken = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
                                     R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
                                     R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGpt4o =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

constexpr auto kFamilies = std::to_array<GgufFamily>({
    {.names = {"llama-bpe", "llama3", "llama-v3", "lfm2"},
     .patterns = {kLlama3},
     .ignore_merges = true,
     .adds_bos = true},
    {.names = {"smaug-bpe", "dbrx"}, .patterns = {kLlama3}},
    {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {kQwen2}, .nfc = true},
    {.names = {"qwen35"}, .patterns = {kQwen35}, .nfc = true},
    {.names = {"smollm", "starcoder", "refact"}, .patterns = {kDigitPattern, kGpt2Pattern}},
    {.names = {"gpt-2", "phi-2"}, .patterns = {kGpt2Pattern}},
    {.names = {"tekken", "pixtral"}, .patterns = {kTekken}, .ignore_merges = true, .adds_bos = true},
    {.names = {"gpt-4o", "llama4"}, .patterns = {kGpt4o}, .ignore_merges = true},
});

}  // namespace

std::span<const GgufFamily> gguf_families() { return kFamilies; }

Result<GgufFamily> gguf_family(std::string_view name) {
  std::string known;
  for (const GgufFamily& family : kFamilies) {
    for (const std::string_view alias : family.names) {
      if (alias.empty()) break;
      if (alias == name) return family;
      known.append(known.empty() ? "" : ", ").append(alias);
    }
  }
  return invalid("tokenizer.ggml.pre {} is not supported; these are: {}", quote(name), known);
}

}  // namespace miser::text::tokenizer
