#pragma once

#include "core/api/service.h"
#include "serving/policy/digest.h"

namespace miser::policy {

// Stands for the model and for all of the request, but for when it came, its trace, whether it streams and its
// Cache-Control.
Digest request_key(const api::ModelCard& model, const api::Request& request);

void add_context_options(Digester& key, const api::ContextOptions& options);

}  // namespace miser::policy
