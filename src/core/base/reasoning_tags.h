#pragma once

#include <array>
#include <string_view>

// The marks that models put around their reasoning.
namespace miser::base {

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
  bool only_leading = false;  // prompts also ask for these tags, so after an answer's start they are part of it
};

inline constexpr ReasoningTags kThinkTags = {"<think>", "</think>"};
inline constexpr ReasoningTags kMistralThinkTags = {"[THINK]", "[/THINK]"};
inline constexpr ReasoningTags kGemmaThinkTags = {"<|channel>thought", "<channel|>"};
inline constexpr ReasoningTags kCommandThinkTags = {"<|START_THINKING|>", "<|END_THINKING|>"};
inline constexpr ReasoningTags kSeedThinkTags = {"<seed:think>", "</seed:think>"};
inline constexpr ReasoningTags kApertusThinkTags = {"<|inner_prefix|>", "<|inner_suffix|>"};

// All that a server may leave in a reply's text.
inline constexpr auto kReasoningTags = std::to_array<ReasoningTags>({
    kThinkTags,
    kMistralThinkTags,
    kGemmaThinkTags,
    kCommandThinkTags,
    kSeedThinkTags,
    kApertusThinkTags,
    {"<|channel|>analysis", "<|channel|>final<|message|>"},  // gpt-oss
    {"◁think▷", "◁/think▷"},                                 // Kimi
    {"<thinking>", "</thinking>"},
    {"<reasoning>", "</reasoning>", true},
    {"<thought>", "</thought>", true},
});

}  // namespace miser::base
