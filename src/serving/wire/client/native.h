#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/json.h"
#include "core/base/result.h"
#include "serving/wire/client/chunk.h"
#include "serving/wire/client/provider.h"

// The writers of requests to Anthropic's Messages and OpenAI's Responses, for the gateway and for `miser measure`. Each
// takes the body of a chat. A field that it does not know goes out as it is, so a server's own extensions still work.
namespace miser::wire {

struct NativeBody {
  Json body;
  std::vector<std::string> warnings;  // what the API cannot do of the chat
  std::string dispensable;            // its members beyond a chat's that a refusal may name, each before a space
};

inline constexpr int kDefaultMessagesLimit = 4096;  // that API requires one
inline constexpr int kLeastThinkingBudget = 1024;   // at Anthropic
inline constexpr int kLeastOpenAiResponseLimit = 16;

// `messages` or `responses` if the URL ends in that route, and otherwise `openai`.
ChunkReader::Format chat_api_at(const net::Url& url);

// The provider as it is through that API. Servers translate it field by field, so only miser keeps its extensions.
Provider provider_through(ChunkReader::Format api, const Provider& provider);

// The member of native_members.h that the API's writer reads, or empty.
std::string_view native_member_of(ChunkReader::Format api);

// An error if the API cannot ask the same question.
Result<NativeBody> messages_body(Json chat, const UpstreamDialect& dialect);
Result<NativeBody> responses_body(Json chat, const UpstreamDialect& dialect);

// Whether the server refuses a max_output_tokens below kLeastOpenAiResponseLimit.
bool has_least_response_limit(const UpstreamDialect& dialect);

// The header lines of a Messages request: its version, and the key if there is one.
std::vector<std::string> messages_headers(const Provider& provider, std::string_view key);

}  // namespace miser::wire
