#pragma once

#include "core/api/service.h"
#include "serving/policy/digest.h"

namespace miser::policy {

// Stands for the model and for all of the request, but for when it came and what it asks of the cache.
Digest request_key(const api::ModelCard& model, const api::Request& request);

void add_context_options(Digester& key, const api::ContextOptions& options);

}  // namespace miser::policy
