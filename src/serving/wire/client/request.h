#pragma once

#include <string>
#include <vector>

#include "core/api/request.h"
#include "serving/wire/client/notes.h"
#include "serving/wire/client/provider.h"
#include "serving/wire/client/reply.h"

namespace miser::wire {

struct Recipient {
  std::string model;  // as the upstream knows it
  UpstreamDialect dialect;
  CallNotes* notes = nullptr;  // of the request's API key
  Separation separation = Separation::none;
  ChunkReader::Format chat_api = ChunkReader::Format::openai;  // or `messages`, or `responses`
};

struct UpstreamRequest {
  std::string route;  // such as "/v1/chat/completions"
  std::string body;
  std::string fields;                 // the body's, with spaces between them
  std::vector<std::string> warnings;  // what this upstream cannot do of it
  UpstreamReply::Plan reading;

  void warn(std::string warning);  // once
};

// Takes out of a chat's body or a message what it has only for another API than the recipient's.
void drop_other_apis_members(Json& holder, const Recipient& to, UpstreamRequest& sent);

// The fields that a client of OpenAI's API decides itself, in this server's spelling. `miser measure` writes them
// through these too, but sends a workload's other fields as they are, so that it times the request that an application
// would send.
void write_token_limit(const UpstreamDialect& dialect, bool is_chat, Json limit, Json& body);
void write_stream_request(const UpstreamDialect& dialect, Json& body);  // with the usage, if the server takes that

// The request as its client sent it, but for what the policies have changed and what this upstream needs otherwise.
// An error if the upstream would answer another question than the client's.
Result<UpstreamRequest> upstream_request(const api::Submission& submission, const Recipient& to, base::TimePoint now);

}  // namespace miser::wire
