#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "loop/traces/trace.h"

// Gives each span the name of its stage: the one that the application's author would know it by.
namespace miser::isolate::application {

// Spans below this depth count as the own time of their ancestor at it.
inline constexpr int kDeepestSpan = 100;

// The spans that have the same names from the root down to themselves.
struct CallPath {
  int parent = -1;
  int depth = 0;
  std::string name;  // with "{id}" for what looks like one
  traces::SpanKind kind = traces::SpanKind::other;
  int stage = 0;
  bool library_made = false;  // such as "ChatOpenAI", "RunnableSequence" or "POST"

  bool calls_tools = false;

  size_t spans = 0;
  size_t outlive_root = 0;
  size_t passed_over = 0;  // while it ran, a sibling ended and the next began
  size_t followed = 0;     // a sibling began, or its parent ended, soon after its end
  bool overtaken = false;  // what comes after it keeps time with a parallel sibling instead
  double ms = 0;
  double children_ms = 0;

  // Whether some requests end without it, so that the others need not have been waiting for it.
  bool outlives_requests() const { return 100 * outlive_root > spans; }

  // Or whether requests go on beside it, and seldom show any sign of its end.
  bool background() const {
    return outlives_requests() || overtaken ||
           (children_ms == 0 && spans >= 10 && 20 * passed_over > spans && 3 * followed < spans);
  }
};

// A span that only marks a message of an ASGI server, such as a chunk of the reply.
bool marks_message(const traces::Span& span);
bool marks_sent_message(const traces::Span& span);

// How far a span may end after its parent and still have been waited for.
double closing_slack(double duration);

class Stages {
 public:
  explicit Stages(const traces::TraceSet& set);

  // -1 for a span that marks a message or lies too deep.
  int path_of(size_t trace, size_t span) const { return path_of_span_[first_span_[trace] + span]; }
  const CallPath& path(int index) const { return paths_[index]; }
  size_t path_count() const { return paths_.size(); }

  const std::string& name(int stage) const { return names_[stage]; }

 private:
  void note_side_work(const traces::Trace& trace, size_t first);
  void find_overtaken(const traces::TraceSet& set);
  void name_stages();

  std::vector<CallPath> paths_;  // a parent before its children
  std::vector<int> path_of_span_;
  std::vector<size_t> first_span_;
  std::vector<std::string> names_;
};

}  // namespace miser::isolate::application
