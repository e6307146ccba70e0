#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/run/timing.h"
#include "loop/isolate/application/stages.h"
#include "loop/traces/critical_path.h"
#include "loop/traces/trace.h"

// Traces as the diagnosis reads them: each call to a model is one leaf, however many libraries recorded it, and failed
// attempts and the waits after them are marked.
namespace miser::isolate::application {

// What a node's own time went on. Those from `decode` on come after a call's first token.
enum class Part { work, queue, cold, jitter, fixed, prefill, reasoning, decode, slowdown, stall };
inline constexpr size_t kParts = static_cast<size_t>(Part::stall) + 1;

struct Parts {
  std::array<float, kParts> ms = {};

  float& operator[](Part part) { return ms[static_cast<size_t>(part)]; }
  float operator[](Part part) const { return ms[static_cast<size_t>(part)]; }
  double total() const { return std::accumulate(ms.begin(), ms.end(), 0.0); }
  double before(Part part) const { return std::accumulate(ms.begin(), ms.begin() + static_cast<int>(part), 0.0); }
  void scale(double factor) {
    for (float& each : ms) each = static_cast<float>(each * factor);
  }
};

enum class Role : uint8_t {
  work,       // the application's own
  call,       // a model generating
  transport,  // around a call that the server recorded too
  caller,     // the load generator's request, around the root span
  throttled,  // an attempt that got a 429, or the wait after it
  retried,    // one that failed otherwise, or the wait after it
};

struct Node {
  const traces::Span* span = nullptr;  // null for the wait between two attempts
  int path = 0;
  int call = -1;  // an index into Requests::calls, if its role is `call`
  Role role = Role::work;
  float own = 0;  // ms that no awaited child covers
};

// All that the spans around one call to a model say of it.
struct Call {
  std::string_view model;
  std::optional<int> prompt_tokens;
  std::optional<int> cached_tokens;
  std::optional<int> output_tokens;
  std::optional<int> reasoning_tokens;
  run::Ms first_token;           // since the node's start; empty if the reply came at once
  run::Ms first_token_received;  // likewise, but by the outermost span, if the server's is the node
  run::Ms queue;                 // as the server states them
  run::Ms prefill;
  std::optional<bool> streamed;
  const traces::TextSketch* input = nullptr;  // null if no text was recorded
  const traces::TextSketch* output = nullptr;
  bool shows_attempts = false;  // its HTTP requests have spans, so a retry would be seen
  bool reasoning_streamed = false;
  bool first_token_at_end = false;  // although it seemed to be streamed
};

// How the reply reaches the user.
enum class Delivery : uint8_t {
  whole,       // at the request's end
  unrecorded,  // taken as whole, for want of any sign
  streamed,
  estimated,  // streamed, but the first token's time comes from a fit
};

struct Request {
  const traces::Trace* trace = nullptr;
  traces::Timeline timeline;  // of its nodes
  size_t first = 0;           // its root in Requests::nodes, which the others follow
  int reply = -1;             // the node of the call whose text the user gets
  Delivery delivery = Delivery::unrecorded;
  bool delivery_seen = false;    // the root or its messages show it, and not only the model's span
  bool reply_guessed = false;    // another call could as well be it
  bool hides_reasoning = false;  // the model streams its reasoning, but the user does not get it
  double lag = 0;                // from the model's first token until the application sends it
  double lag_outside = 0;        // from then until the caller has it
  bool failed = false;
  bool lost_its_calls = false;  // it succeeded, though every call to a model failed

  // When the user got a first token that no call to a model explains: in which node, and after what share of it.
  std::optional<std::pair<int, double>> shown_in;
  bool shown_before_calls = false;  // and the request went on to wait for such a call

  bool from_caller() const { return trace->caller != nullptr; }
  int size() const { return static_cast<int>(timeline.spans().size()); }
  bool streams() const { return delivery == Delivery::streamed || delivery == Delivery::estimated; }
};

// It refers to the traces.
struct Requests {
  explicit Requests(const traces::TraceSet& set);

  const Node& node(const Request& request, int index) const {
    return nodes[request.first + static_cast<size_t>(index)];
  }
  const CallPath& path(const Node& of) const { return stages.path(of.path); }
  int stage(const Node& of) const { return path(of).stage; }
  const traces::TextSketch* input(const Node& of) const;  // null if no text was recorded
  const traces::TextSketch* output(const Node& of) const;

  Stages stages;
  std::vector<Request> all;  // one for each trace
  std::vector<Node> nodes;
  std::vector<Call> calls;
  size_t left_out = 0;  // traces that the set lacks
};

bool is_throttled(const traces::Span& span);
bool has_failed(const traces::Span& span);

}  // namespace miser::isolate::application
