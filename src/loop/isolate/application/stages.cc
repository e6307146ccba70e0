#include "loop/isolate/application/stages.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <unordered_map>

#include "core/base/words.h"
#include "core/run/statistics.h"

namespace miser::isolate::application {
namespace {

using traces::SpanKind;

// A library's span takes its parent's name if it is at least this share of all that the parent calls.
constexpr double kWrappedShare = 0.95;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_hex(char c) { return std::isxdigit(static_cast<unsigned char>(c)) != 0; }
bool is_word_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0; }

// "GET /orders/1234" and "run 0b9e4f1c-..." name one stage each, however many orders and runs there are.
void append_without_ids(std::string_view name, std::string& out) {
  for (size_t at = 0; at < name.size();) {
    size_t end = at;
    while (end < name.size() && (is_hex(name[end]) || (end > at && name[end] == '-'))) ++end;
    const std::string_view word = name.substr(at, end - at);
    const bool whole = end == name.size() || !is_word_character(name[end]);
    const bool in_address = at > 0 && name[at - 1] == '/' && (end == name.size() || name[end] == '/');
    const bool is_id = word.size() >= 16 ? std::ranges::any_of(word, is_digit)
                                         : in_address && !word.empty() && std::ranges::all_of(word, is_digit);
    if (whole && is_id) {
      out += "{id}";
    } else {
      end = std::max(end, at + 1);
      while (end < name.size() && is_word_character(name[end - 1]) && is_word_character(name[end])) ++end;
      out += name.substr(at, end - at);
    }
    at = end;
  }
}

// "OpenAIEmbedding" of "OpenAIEmbedding.get_query_embedding", as LlamaIndex and CrewAI name their spans.
std::string_view class_in(std::string_view name) {
  const size_t dot = name.find('.');
  const bool is_method = dot != std::string_view::npos && dot + 1 < name.size() && name[0] >= 'A' && name[0] <= 'Z' &&
                         name.find(' ') == std::string_view::npos && !is_digit(name[dot + 1]);
  return is_method ? name.substr(0, dot) : std::string_view();
}

bool is_library_made(const traces::Span& span) {
  const std::string name = base::lower_case(span.name);
  const auto starts = [&](std::string_view start) { return name.starts_with(start); };
  const auto equals = [&](std::string_view other) { return name == other; };
  constexpr std::array kWrappers = {"runnable", "channelwrite", "channelread", "langgraph", "__start__", "pregel"};
  constexpr std::array kMethods = {"get", "post", "put", "patch", "delete", "head", "http"};
  constexpr std::array kCallStarts = {"chat ",      "chat.",  "text_completion", "generate_content", "embeddings ",
                                      "openai",     "ollama", "anthropic",       "litellm",          "ai.",
                                      "completion", "llm.",   "azure",           "bedrock",          "messages"};
  constexpr std::array kCallNames = {"chat", "llm", "response", "responses", "generation", "call_llm", "embeddings"};
  if (std::ranges::any_of(kWrappers, starts) || !class_in(span.name).empty() || name == "turn") return true;
  if (std::ranges::any_of(kMethods, [&](std::string_view each) { return name.substr(0, name.find(' ')) == each; })) {
    return true;
  }
  if (span.kind == SpanKind::retrieval) return name == "vectorstoreretriever";
  if (span.kind != SpanKind::model && span.kind != SpanKind::embedding) return false;
  const bool is_class = !span.name.empty() && span.name[0] >= 'A' && span.name[0] <= 'Z' &&
                        span.name.find_first_of(" _") == std::string::npos &&
                        span.name.find_first_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ", 1) != std::string::npos;
  return is_class || std::ranges::any_of(kCallStarts, starts) || std::ranges::any_of(kCallNames, equals);
}

bool only_wraps(SpanKind kind) { return kind == SpanKind::other || kind == SpanKind::chain || kind == SpanKind::agent; }

// Whether a library's span is no more than the way in which its parent does its work.
bool is_part_of(const CallPath& path, const CallPath& parent) {
  if (!class_in(path.name).empty() && class_in(path.name) == class_in(parent.name)) return true;
  if (path.kind == parent.kind && !only_wraps(path.kind)) return true;
  if (path.kind == SpanKind::http && !only_wraps(parent.kind)) return true;
  // An agent stands for its model and its tools together, whichever takes longer.
  if (parent.kind == SpanKind::agent || parent.calls_tools) return false;
  return path.ms >= kWrappedShare * parent.children_ms;
}

}  // namespace

bool marks_sent_message(const traces::Span& span) { return span.parent >= 0 && span.name.ends_with(" http send"); }

bool marks_message(const traces::Span& span) {
  return marks_sent_message(span) || (span.parent >= 0 && span.name.ends_with(" http receive"));
}

double closing_slack(double duration) { return std::max(5.0, 0.03 * duration); }

Stages::Stages(const traces::TraceSet& set) {
  std::unordered_map<std::string, int> known;  // by the parent's index and the name
  std::string key;
  for (const traces::Trace& trace : set.traces) {
    const size_t first = first_span_.emplace_back(path_of_span_.size());
    for (const traces::Span& span : trace.spans) {
      const int parent = span.parent < 0 ? -1 : path_of_span_[first + static_cast<size_t>(span.parent)];
      if (marks_message(span) || (span.parent >= 0 && (parent < 0 || paths_[parent].depth == kDeepestSpan))) {
        path_of_span_.push_back(-1);
        continue;
      }
      key.assign(reinterpret_cast<const char*>(&parent), sizeof parent);
      append_without_ids(span.name, key);
      const auto [entry, is_new] = known.try_emplace(key, static_cast<int>(paths_.size()));
      if (is_new) {
        paths_.push_back({.parent = parent,
                          .depth = parent < 0 ? 0 : paths_[parent].depth + 1,
                          .name = key.substr(sizeof parent),
                          .kind = span.kind,
                          .library_made = is_library_made(span)});
      }
      CallPath& path = paths_[path_of_span_.emplace_back(entry->second)];
      const double duration = span.end - span.start;
      ++path.spans;
      path.ms += duration;
      if (span.end > trace.spans.front().end + closing_slack(duration)) ++path.outlive_root;
      if (parent < 0) continue;
      paths_[parent].children_ms += duration;
      paths_[parent].calls_tools |= span.kind == SpanKind::tool;
    }
    note_side_work(trace, first);
  }
  find_overtaken(set);
  name_stages();
}

// A span that starts after a pause may follow the sibling that ended last, or work without a span on a parallel branch.
// Over many requests, the pause is steady after the one that it follows.
void Stages::find_overtaken(const traces::TraceSet& set) {
  constexpr size_t kNearby = 16;
  constexpr size_t kFewest = 10;
  struct Pauses {
    std::vector<double> after_last;
    std::vector<double> after_other;
  };
  std::map<std::array<int, 3>, Pauses> by_paths;  // of the last sibling, the other one, and the span
  std::vector<size_t> ended;
  for (size_t t = 0; t < set.traces.size(); ++t) {
    const std::vector<traces::Span>& spans = set.traces[t].spans;
    const auto end_of = [&](size_t i) { return spans[i].end; };
    for (size_t i = 3; i < spans.size(); ++i) {
      ended.clear();
      for (size_t j = i - std::min(i, kNearby); j < i && path_of(t, i) >= 0; ++j) {
        if (spans[j].parent == spans[i].parent && path_of(t, j) >= 0 && end_of(j) <= spans[i].start + closing_slack(0))
          ended.push_back(j);
      }
      if (ended.size() < 2) continue;
      const size_t last = std::ranges::max(ended, {}, end_of);
      for (const size_t other : ended) {
        if (path_of(t, other) == path_of(t, last) || end_of(other) <= spans[last].start + closing_slack(0)) continue;
        Pauses& pauses = by_paths[{path_of(t, last), path_of(t, other), path_of(t, i)}];
        pauses.after_last.push_back(spans[i].start - end_of(last));
        pauses.after_other.push_back(spans[i].start - end_of(other));
      }
    }
  }
  const auto spread = [](const std::vector<double>& ms) { return *run::percentile(ms, 75) - *run::percentile(ms, 25); };
  for (const auto& [paths, pauses] : by_paths) {
    if (pauses.after_last.size() < kFewest || *run::median(pauses.after_last) < 2 * closing_slack(0)) continue;
    paths_[paths[0]].overtaken |= spread(pauses.after_last) > closing_slack(0) + 3 * spread(pauses.after_other);
  }
}

void Stages::note_side_work(const traces::Trace& trace, size_t first) {
  constexpr size_t kNearby = 64;  // later spans that are looked at
  constexpr double kSoonMs = 50;
  const std::vector<traces::Span>& spans = trace.spans;
  std::vector<double> last_end(spans.size(), -kSoonMs);  // by parent: of the child that began last
  std::vector<bool> takes_over(spans.size());
  for (size_t i = 1; i < spans.size(); ++i) {
    if (path_of_span_[first + i] < 0) continue;
    double& end = last_end[static_cast<size_t>(spans[i].parent)];
    takes_over[i] = spans[i].start >= end - closing_slack(0) && spans[i].start <= end + closing_slack(0);
    if (spans[i].end - spans[i].start > closing_slack(0)) end = spans[i].end;
  }
  for (size_t i = 1; i < spans.size(); ++i) {
    const traces::Span& span = spans[i];
    if (path_of_span_[first + i] < 0 || span.kind != SpanKind::other) continue;
    const auto soon = [&](double moment) {
      return moment >= span.end - closing_slack(0) && moment <= span.end + kSoonMs;
    };
    bool passed_over = false;
    bool followed = soon(spans[static_cast<size_t>(span.parent)].end);
    for (size_t j = i + 1; j < std::min(spans.size(), i + kNearby); ++j) {
      if (spans[j].parent != span.parent || path_of_span_[first + j] < 0) continue;
      followed = followed || soon(spans[j].start);
      passed_over = passed_over ||
                    (takes_over[j] && spans[j].start > span.start + kSoonMs && spans[j].start < span.end - kSoonMs);
    }
    CallPath& path = paths_[path_of_span_[first + i]];
    path.passed_over += passed_over ? 1 : 0;
    path.followed += followed ? 1 : 0;
  }
}

void Stages::name_stages() {
  std::unordered_map<std::string_view, int> known;
  std::vector<int> authored(paths_.size(), -1);  // the author's span that each is part of
  std::vector<int> named_by(paths_.size());
  for (int i = 0; i < std::ssize(paths_); ++i) {
    CallPath& path = paths_[i];
    named_by[i] = i;
    if (!path.library_made) {
      if (path.parent >= 0) authored[i] = i;
    } else if (path.parent >= 0 && is_part_of(path, paths_[path.parent])) {
      const CallPath& parent = paths_[path.parent];
      authored[i] = authored[path.parent];
      // Among a library's own names, a retriever's or a model's says more than a wrapper's or an HTTP method.
      const bool says_more = parent.parent < 0 || (only_wraps(parent.kind) && path.kind != SpanKind::http &&
                                                   (!only_wraps(path.kind) || !class_in(path.name).empty()));
      named_by[i] = authored[i] >= 0 ? authored[i] : says_more ? i : named_by[path.parent];
    }
    const std::string& name = paths_[named_by[i]].name;
    const auto [entry, is_new] = known.try_emplace(name, static_cast<int>(names_.size()));
    if (is_new) names_.push_back(name);
    path.stage = entry->second;
  }
}

}  // namespace miser::isolate::application
