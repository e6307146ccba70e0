#pragma once

#include <functional>
#include <memory>

#include "core/api/service.h"
#include "core/net/http_server.h"
#include "serving/server/recording.h"
#include "serving/wire/openai_request.h"

namespace miser::server {

// Whether start_generation() must turn token ids into text, which is too slow for the I/O thread.
bool needs_detokenizing(const wire::GenerationCall& call);

// Called once, and must not block. It may be empty.
using EndingSink = std::function<void(Ending)>;

// Submits the call and answers from its events. The work is cancelled when the client leaves or the server stops.
Status start_generation(api::Service& service, wire::GenerationCall call,
                        const std::shared_ptr<net::Responder>& responder, EndingSink ended);

}  // namespace miser::server
