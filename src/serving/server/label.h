#pragma once

#include "core/net/http_server.h"
#include "serving/server/ending.h"
#include "serving/wire/openai_request.h"

namespace miser::server {

// What is known before the body is read. `route` and `operation` must live for good.
Label label_of(const net::IncomingRequest& request, std::string_view route, std::string_view operation,
               std::shared_ptr<const api::Account> account);

void describe(const wire::GenerationCall& call, Label& label);

// Tells the call's requests whose they are.
void sign(const Label& label, wire::GenerationCall& call);

}  // namespace miser::server
