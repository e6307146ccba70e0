#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/run/record.h"
#include "loop/traces/text_sketch.h"

// An application's requests as trees of spans, in one form whichever tool recorded them.
namespace miser::traces {

enum class SpanKind {
  other,
  model,  // a call that generates text
  embedding,
  retrieval,
  rerank,
  tool,
  guardrail,
  agent,
  chain,  // a framework's wrapper around other spans, such as a workflow or a graph's node
  http,   // an outgoing HTTP or RPC call
};

// What was not recorded is empty, never 0.
struct ModelCall {
  std::string model;
  std::optional<int> prompt_tokens;  // with the cached ones
  std::optional<int> cached_tokens;
  std::optional<int> output_tokens;  // with reasoning
  std::optional<int> reasoning_tokens;
  run::Ms first_token;  // since the span's start
  run::Ms queue;        // the server's own times, if the span is a server's
  run::Ms prefill;
  std::optional<bool> streamed;
};

struct Span {
  std::string name;  // valid UTF-8, but otherwise as the application wrote it
  std::string service;
  SpanKind kind = SpanKind::other;
  double start = 0;  // ms since the trace's start, after any correction of clock skew
  double end = 0;    // at least `start`, and perhaps after its parent's end
  int parent = -1;   // an index into Trace::spans, lower than the span's own; -1 for the root
  bool failed = false;
  std::optional<int> http_status;
  ModelCall call;    // of a model or embedding span
  TextSketch input;  // a model call's messages in order, a tool's arguments, a query
  TextSketch output;
};

struct Trace {
  std::string id;
  double started = 0;       // ms since 1970
  std::vector<Span> spans;  // never empty; the root is first, and siblings are in order of their start
  bool repaired = false;    // its root was missing, or a span's parent was

  // Set by a join with a run: the request as the load generator saw it, from its planned time on.
  std::shared_ptr<const Span> caller;
  bool is_bystander = false;  // it adds to the load, but is not judged
};

struct TraceSet {
  std::string format;              // for people: "OTLP", "Jaeger"
  std::vector<Trace> traces;       // in order of their start
  size_t left_out = 0;             // traces whose length is unknown
  std::vector<std::string> notes;  // sentences on what was dropped or repaired
};

}  // namespace miser::traces
