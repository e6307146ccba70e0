#pragma once

#include "core/net/http_server.h"
#include "serving/server/ending.h"
#include "serving/wire/openai_request.h"

namespace miser::server {

// What is known before the body is read. `route` and `operation` must live for good.
Label label_of(const net::IncomingRequest& request, std::string_view route, std::string_view operation, int tenant);

void describe(const wire::GenerationCall& call, Label& label);

}  // namespace miser::server
