#pragma once

#include <memory>

#include "serving/server/generation.h"
#include "serving/wire/encoding_request.h"

namespace miser::server {

// Hands work to a thread that may take its time.
using Offload = std::function<void(std::function<void()>)>;

// Submits the call and answers with its result. The work is cancelled when the client leaves or the server stops.
void start_encoding(api::Service& service, wire::EncodingCall call, const std::shared_ptr<net::Responder>& responder,
                    Witness witness, Offload offload);

}  // namespace miser::server
