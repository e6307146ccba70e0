#pragma once

#include "serving/wire/reply_writer.h"

namespace miser::wire {

// For OpenAI's Responses API.
std::unique_ptr<ReplyWriter> make_responses_reply(const ReplyForm& form, const api::ModelCard& card);

}  // namespace miser::wire
