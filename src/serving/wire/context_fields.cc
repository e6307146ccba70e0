#include "serving/wire/context_fields.h"

#include <limits>

namespace miser::wire {

api::ContextOptions read_context_options(Field& body) {
  constexpr int kMost = std::numeric_limits<int>::max();
  return {.prompt_budget = body.take("prompt_budget").integer(0, kMost),
          .summarize_history = body.take("summarize_history").boolean(),
          .keep_documents = body.take("keep_documents").integer(0, kMost),
          .document_delimiter = body.take("document_delimiter").text(),
          .drop_repeats = body.take("drop_repeats").boolean()};
}

void refuse_context_options(Field& body) {
  for (const char* key :
       {"documents", "prompt_budget", "summarize_history", "keep_documents", "document_delimiter", "drop_repeats"}) {
    body.take(key).unsupported("that outside a chat");
  }
}

Json context_json(const api::ContextReport& report) {
  return {{"tokens_removed", report.tokens_removed},
          {"messages_dropped", report.messages_dropped},
          {"messages_summarized", report.messages_summarized},
          {"summary_pending", report.summary_pending},
          {"documents_dropped", report.documents_dropped},
          {"documents_kept", report.documents_kept},
          {"repeats_dropped", report.repeats_dropped},
          {"output_cap", report.output_cap ? Json(*report.output_cap) : Json()},
          {"output_cut", report.output_cut},
          {"warnings", report.warnings}};
}

}  // namespace miser::wire
