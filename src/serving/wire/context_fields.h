#pragma once

#include "core/api/event.h"
#include "core/api/request.h"
#include "serving/wire/field.h"

// The context policies' part of a request and of its reply.
namespace miser::wire {

api::ContextOptions read_context_options(Field& body);

// For a prompt that is no chat.
void refuse_context_options(Field& body);

// A reply's `context`.
Json context_json(const api::ContextReport& report);

}  // namespace miser::wire
