#pragma once

#include <cstddef>

#include "core/api/request.h"
#include "serving/wire/field.h"

namespace miser::wire {

inline constexpr size_t kMaxMessages = 100'000;  // also of one message's parts
inline constexpr size_t kMaxTools = 4096;        // also of one message's tool calls

// Rendering a prompt makes no promise about the reply, so it takes tool options that generation must refuse.
enum class ChatUse { generate, render };

// Takes the fields that make up the prompt out of an OpenAI chat request.
api::Chat read_chat(Field& body, ChatUse use);

// A string, or text parts, which are joined with newlines.
std::optional<std::string> read_content(Field content);

}  // namespace miser::wire
