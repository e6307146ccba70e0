#pragma once

#include <cstddef>
#include <string>

#include "core/api/request.h"

namespace miser::api {

inline constexpr size_t kMaxDocuments = 10'000;  // of a chat's own, and within one message

// A line "key: value" for each member but "text", and then the text.
std::string document_text(const Json& document);

// For a model that has no place for documents: they become <document> blocks at the start of the last user's message,
// or a user's message of their own if there is none.
Chat with_documents_in_message(Chat chat);

}  // namespace miser::api
