#include "serving/wire/reply_writer.h"

#include <random>

#include "serving/wire/context_fields.h"
#include "serving/wire/messages_reply.h"
#include "serving/wire/openai_reply.h"
#include "serving/wire/responses_reply.h"
#include "serving/wire/timings.h"

namespace miser::wire {
namespace {

uint64_t random_bits() {
  thread_local std::mt19937_64 random = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return random();
}

}  // namespace

std::unique_ptr<ReplyWriter> make_reply_writer(const ReplyForm& form, const api::ModelCard& card,
                                               std::vector<std::string> prompts) {
  if (form.endpoint == Endpoint::responses) return make_responses_reply(form, card);
  if (form.endpoint == Endpoint::messages) return make_messages_reply(form, card);
  return std::make_unique<OpenAiReply>(form, card, std::move(prompts));
}

std::string new_reply_id(std::string_view prefix) {
  return fmt::format("{}{:016x}{:016x}", prefix, random_bits(), random_bits());
}

std::string new_call_id() {
  constexpr std::string_view kSymbols = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string id;
  for (uint64_t bits = random_bits(); id.size() < 9; bits /= kSymbols.size()) id += kSymbols[bits % kSymbols.size()];
  return id;
}

void add_own_members(const api::Finished& finished, base::TimePoint now, Json& reply) {
  if (finished.context) reply["context"] = context_json(*finished.context);
  if (!finished.warnings.empty()) reply["warnings"] = finished.warnings;
  reply["timings"] = Json::parse(timings_text(finished, now));
}

}  // namespace miser::wire
