#include "loop/isolate/application/requests.h"

#include <algorithm>
#include <cmath>

namespace miser::isolate::application {
namespace {

using traces::kOverlapMs;
using traces::Span;
using traces::SpanKind;

constexpr double kHandOverMs = 60;   // by which a framework's callbacks may end a span after the next began
constexpr size_t kNearbySpans = 16;  // how far the searches for a twin or a retry look

// A span while the tree is being rearranged.
struct Draft {
  const Span* span = nullptr;
  double start = 0;
  double end = 0;
  int parent = -1;
  int path = -1;  // -1 if it is left out
  bool is_model = false;
  bool awaited = true;
  bool spoiled = false;    // it failed, or the last thing that it called did
  bool throttled = false;  // and with a 429
  bool shows_attempts = false;
  int calls = 0;  // that succeeded, in it or below
  int attempts = 0;
  std::vector<int> children;

  double duration() const { return end - start; }
};

const traces::TextSketch* if_recorded(const traces::TextSketch& sketch) { return sketch.bytes > 0 ? &sketch : nullptr; }

class RequestBuilder {
 public:
  RequestBuilder(const traces::Trace& trace, size_t index, Requests& requests) : trace_(trace), requests_(requests) {
    drafts_.reserve(trace.spans.size());
    for (const Span& span : trace.spans) {
      if (marks_sent_message(span)) sends_.push_back(span.start);
      drafts_.push_back({.span = &span,
                         .start = span.start,
                         .end = span.end,
                         .parent = span.parent,
                         .path = requests.stages.path_of(index, drafts_.size()),
                         .is_model = span.kind == SpanKind::model});
    }
    std::ranges::sort(sends_);
  }

  Request build() {
    find_unawaited();
    adopt_strays();
    for (int i = 1; i < std::ssize(drafts_); ++i) {
      if (drafts_[i].path >= 0) drafts_[drafts_[i].parent].children.push_back(i);
    }
    find_calls(0, 0);
    const size_t first = requests_.nodes.size();
    const Span* caller = trace_.caller.get();
    if (caller != nullptr) {
      add_node({.span = caller, .path = drafts_[0].path, .role = Role::caller},
               {.start = caller->start, .end = caller->end});
    }
    emit(0, caller != nullptr ? 0 : -1, Role::work);
    if (caller != nullptr) {
      requests_.nodes[first].own =
          static_cast<float>(caller->end - caller->start - (intervals_[1].end - intervals_[1].start));
    }
    Request request{.trace = &trace_,
                    .timeline = traces::Timeline(std::move(intervals_)),
                    .first = first,
                    .failed = has_failed(caller != nullptr ? *caller : trace_.spans.front())};
    request.lost_its_calls = !request.failed && drafts_[0].attempts > 0 && drafts_[0].calls == 0;
    find_reply(request);
    return request;
  }

 private:
  // A span may outlive its parent, as a stream does the function that returned it. The request waited for it if
  // something follows right on its end.
  void find_unawaited() {
    std::vector<double> moments;
    const auto followed = [&](const Draft& draft) {
      if (moments.empty()) {
        moments.push_back(drafts_[0].end);
        for (const Draft& each : drafts_) {
          if (each.path >= 0) moments.push_back(each.start);
        }
        std::ranges::sort(moments);
      }
      const auto next = std::ranges::lower_bound(moments, std::max(draft.end - kOverlapMs, draft.start + kOverlapMs));
      return next != moments.end() && *next <= draft.end + closing_slack(0);
    };
    for (int i = static_cast<int>(drafts_.size()) - 1; i > 0; --i) {
      Draft& draft = drafts_[i];
      if (draft.path < 0) continue;
      Draft& parent = drafts_[draft.parent];
      const double slack = closing_slack(draft.duration());
      const bool outlives = draft.end > parent.end + slack;
      const bool background = requests_.stages.path(draft.path).background();
      if (!outlives && !background) continue;
      const bool streams =
          !background && draft.is_model && (draft.span->call.first_token || draft.span->call.streamed == true);
      draft.awaited = draft.end <= drafts_[0].end + slack && (streams || followed(draft));
      if (draft.awaited && outlives) parent.end = std::min(draft.end, drafts_[0].end);
    }
  }

  bool descends(int draft, int ancestor) const {
    for (int depth = 0; draft >= 0 && depth <= 2 * kDeepestSpan; ++depth) {
      draft = drafts_[draft].parent;
      if (draft == ancestor) return true;
    }
    return false;
  }

  static bool could_be_inside(const Draft& stray, const Draft& call) {
    if (stray.end > call.end + closing_slack(0) || stray.duration() > call.duration() + kOverlapMs) return false;
    if (!stray.is_model) return !call.is_model || !stray.span->name.starts_with("GET");
    if (!call.is_model) return false;
    const auto agree = [](std::optional<int> a, std::optional<int> b) { return !a || !b || a == b; };
    return stray.span->name != call.span->name && stray.span->service == call.span->service &&
           stray.duration() >= 0.9 * call.duration() &&
           agree(stray.span->call.prompt_tokens, call.span->call.prompt_tokens) &&
           agree(stray.span->call.output_tokens, call.span->call.output_tokens) &&
           // Two calls that an author named and ran side by side are not one call that two libraries saw.
           (stray.span->call.prompt_tokens && call.span->call.prompt_tokens);
  }

  // Some instrumentation, such as LangChain's callbacks, does not make its span the current one. The spans of the SDK
  // and of the HTTP client then lie beside the span that they belong to.
  void adopt_strays() {
    std::vector<int> owners;
    for (int i = 1; i < std::ssize(drafts_); ++i) {
      const SpanKind kind = drafts_[i].span->kind;
      if (drafts_[i].path >= 0 && kind != SpanKind::other && kind != SpanKind::http) owners.push_back(i);
    }
    const auto start_of = [&](int draft) { return drafts_[draft].start; };
    std::ranges::stable_sort(owners, {}, start_of);
    std::vector<bool> adopted(drafts_.size());
    for (int i = 1; i < std::ssize(drafts_) && !owners.empty(); ++i) {
      Draft& stray = drafts_[i];
      if (stray.path < 0 || !requests_.stages.path(stray.path).library_made) continue;
      int best = adopted[stray.parent] ? stray.parent : -1;
      double best_distance = 0;
      const bool may_stray =
          best < 0 && (stray.span->kind == SpanKind::http || stray.is_model) && !drafts_[stray.parent].is_model;
      auto owner = std::ranges::upper_bound(owners, stray.start + kOverlapMs, {}, start_of);
      for (size_t tried = 0; may_stray && owner != owners.begin() && tried < kNearbySpans; ++tried) {
        const int candidate = *--owner;
        const Draft& outer = drafts_[candidate];
        // A streamed call's HTTP span ends early, and a retry's starts late, so the nearer end counts most.
        const double lead = std::abs(stray.start - outer.start);
        const double rest = std::abs(outer.end - stray.end);
        const double distance = std::min(lead, rest) + 0.1 * std::max(lead, rest);
        if (candidate == i || !could_be_inside(stray, outer)) continue;
        const bool is_inner = best >= 0 && descends(candidate, best);
        if (best >= 0 && !is_inner && (distance >= best_distance || descends(best, candidate))) continue;
        if (!descends(candidate, stray.parent) || descends(candidate, i)) continue;
        best = candidate;
        best_distance = distance;
      }
      if (best < 0) continue;
      adopted[i] = true;
      stray.parent = best;
      stray.path = drafts_[best].path;
    }
  }

  // The steps of a streaming pipeline overlap: each begins on the first piece of the one before, as an output parser
  // does on a model's first token, and waits for the rest. Such a step is taken to begin when the one before has ended.
  void put_in_series(std::vector<int>& siblings) {
    for (size_t i = 1; i < siblings.size(); ++i) {
      Draft& next = drafts_[siblings[i]];
      for (size_t before = i; next.awaited && before > i - std::min(i, kNearbySpans); --before) {
        const Draft& last = drafts_[siblings[before - 1]];
        const double overlap = last.end - next.start;
        if (!last.awaited || overlap <= kOverlapMs || next.end < last.end - kOverlapMs ||
            next.start <= last.start + kOverlapMs)
          continue;
        const bool is_closing = !last.children.empty() && drafts_[last.children.back()].end <= next.start + kOverlapMs;
        const bool hands_over = overlap < 0.15 * last.duration() && (overlap < kHandOverMs || is_closing);
        const bool consumes =
            last.calls > 0 && next.attempts == 0 && next.children.empty() && next.span->kind == SpanKind::chain;
        if (hands_over || consumes) next.start = std::min(last.end, next.end);
      }
    }
    std::ranges::stable_sort(siblings, {}, [&](int child) { return drafts_[child].start; });
  }

  // A span that ends just as a parallel sibling does was ended by it, as a heartbeat, a consumer's poll or the loser of
  // a race is. The sibling is the one that calls a model, that succeeded, or that began later.
  void drop_companions(const std::vector<int>& siblings) {
    for (size_t i = 0; i < siblings.size(); ++i) {
      Draft& one = drafts_[siblings[i]];
      const double slack = 2 * closing_slack(0) + 0.002 * one.duration();
      if (one.calls > 0 || one.duration() < 10 * slack) continue;
      // It may have gone on beside any number of steps, of which the last ends it.
      const auto ended_it = [&](size_t j) {
        const Draft& other = drafts_[siblings[j]];
        if (j == i || !other.awaited || other.spoiled || other.duration() < slack) return false;
        if (one.end < other.end - kOverlapMs || one.end > other.end + slack) return false;
        return other.calls > 0 || one.spoiled || (one.children.empty() && other.start > one.start + 10 * slack);
      };
      const auto later = std::ranges::lower_bound(siblings, one.end, {}, [&](int each) { return drafts_[each].start; });
      const auto end = static_cast<size_t>(later - siblings.begin());
      for (size_t j = end - std::min(end, kNearbySpans); j < end && one.awaited; ++j) one.awaited = !ended_it(j);
    }
  }

  // Leaves `is_model` set on just the innermost span of each call.
  void find_calls(int index, int depth) {
    if (depth > kDeepestSpan) drafts_[index].children.clear();
    std::ranges::stable_sort(drafts_[index].children, {}, [&](int child) { return drafts_[child].start; });
    for (size_t i = 0; i < drafts_[index].children.size(); ++i) {
      const int child = drafts_[index].children[i];
      find_calls(child, depth + 1);
      drafts_[index].calls += drafts_[child].calls;
      drafts_[index].attempts += drafts_[child].attempts;
    }
    Draft& draft = drafts_[index];
    put_in_series(draft.children);
    drop_companions(draft.children);
    int last = -1;
    for (const int child : draft.children) {
      if (drafts_[child].awaited && (last < 0 || drafts_[child].end >= drafts_[last].end)) last = child;
    }
    if (last >= 0 && draft.is_model && drafts_[last].span->kind == SpanKind::tool) last = -1;
    draft.spoiled = has_failed(*draft.span) || (last >= 0 && drafts_[last].spoiled);
    draft.throttled = is_throttled(*draft.span) || (last >= 0 && drafts_[last].throttled);
    if (!draft.is_model) return;
    if (draft.attempts > 0) {
      draft.is_model = false;
      return;
    }
    draft.attempts = 1;
    draft.calls = draft.spoiled ? 0 : 1;
    separate_generation(index);
  }

  // A call's span may also hold failed HTTP attempts before the generation, and tools after it. Then the generation
  // becomes a child among them. Its other children say nothing new.
  void separate_generation(int index) {
    Draft generation = drafts_[index];
    const std::vector<int> children = std::move(generation.children);
    generation.children = {};
    generation.parent = index;
    std::vector<int> kept;
    bool after_failure = false;
    for (const int child : children) {
      const Draft& inner = drafts_[child];
      if (inner.span->kind == SpanKind::tool) {
        generation.end = std::min(generation.end, std::max(inner.start, generation.start));
        kept.push_back(child);
      } else if (inner.span->kind == SpanKind::http && inner.start < generation.end) {
        generation.shows_attempts = true;
        if (after_failure) generation.start = std::max(generation.start, inner.start);
        after_failure = inner.spoiled;
        if (inner.spoiled) kept.push_back(child);
      }
    }
    if (after_failure)
      std::erase_if(kept,
                    [&](int child) { return drafts_[child].spoiled && drafts_[child].start >= generation.start; });
    drafts_[index].shows_attempts = generation.shows_attempts;
    if (!kept.empty()) {
      const auto later = std::ranges::find_if(kept, [&](int child) { return drafts_[child].start >= generation.end; });
      kept.insert(later, static_cast<int>(drafts_.size()));
      drafts_[index].is_model = false;
      drafts_.push_back(std::move(generation));
    }
    drafts_[index].children = std::move(kept);
  }

  // Fills what the innermost span left out from those around it that describe the same call.
  Call call_of(int index, const traces::Interval& interval) {
    Call call{.shows_attempts = drafts_[index].shows_attempts};
    const auto fill = [](auto& field, const auto& value) {
      if (!field) field = value;
    };
    for (int i = index; i >= 0 && drafts_[i].calls <= 1; i = drafts_[i].parent) {
      const Span& span = *drafts_[i].span;
      if (span.kind == SpanKind::http) call.shows_attempts = true;
      if (span.kind != SpanKind::model) continue;
      if (call.model.empty()) call.model = span.call.model;
      fill(call.prompt_tokens, span.call.prompt_tokens);
      fill(call.cached_tokens, span.call.cached_tokens);
      fill(call.output_tokens, span.call.output_tokens);
      fill(call.reasoning_tokens, span.call.reasoning_tokens);
      fill(call.queue, span.call.queue);
      fill(call.prefill, span.call.prefill);
      fill(call.streamed, span.call.streamed);
      fill(call.input, if_recorded(span.input));
      fill(call.output, if_recorded(span.output));
      if (span.call.first_token) call.first_token_received = span.start + *span.call.first_token - interval.start;
      fill(call.first_token, call.first_token_received);
    }
    if (call.first_token && *call.first_token < 0) {
      call.first_token = *call.first_token < -kHandOverMs ? std::nullopt : run::Ms(0);
    }
    return call;
  }

  // The position among `siblings` of the attempt that repeats the failed one at `at`, or 0.
  size_t retry_of(const std::vector<int>& siblings, size_t at) const {
    const Draft& failed = drafts_[siblings[at]];
    for (size_t next = at + 1; failed.spoiled && next < std::min(siblings.size(), at + kNearbySpans); ++next) {
      const Draft& draft = drafts_[siblings[next]];
      if (draft.start < failed.end - kOverlapMs) continue;
      const bool in_one_call = draft.span == drafts_[draft.parent].span;
      if (draft.path == failed.path || in_one_call || (draft.attempts > 0 && failed.attempts > 0 && failed.calls == 0))
        return next;
      // Only a pause can lie between two attempts.
      if (!draft.children.empty() || draft.span->kind != SpanKind::other) break;
    }
    return 0;
  }

  int add_node(const Node& node, traces::Interval interval) {
    if (interval.parent >= 0) {
      const traces::Interval& parent = intervals_[interval.parent];
      interval.start = std::max(interval.start, parent.start);
      interval.end = std::max(interval.end, interval.start);
      if (interval.awaited) {
        interval.start = std::min(interval.start, parent.end);
        interval.end = std::min(interval.end, parent.end);
      }
    }
    requests_.nodes.push_back(node);
    intervals_.push_back(interval);
    return static_cast<int>(intervals_.size()) - 1;
  }

  Role role_of(const Draft& draft) const {
    if (draft.spoiled && draft.is_model) return draft.throttled ? Role::throttled : Role::retried;
    if (draft.is_model) return Role::call;
    const bool is_client = draft.span->kind == SpanKind::model || draft.span->kind == SpanKind::http;
    int inner = draft.children.size() == 1 && is_client ? draft.children[0] : -1;
    while (inner >= 0 && drafts_[inner].span->service == draft.span->service) {
      inner = drafts_[inner].children.size() == 1 ? drafts_[inner].children[0] : -1;
    }
    return inner >= 0 && draft.calls == 1 ? Role::transport : Role::work;
  }

  // Adds the node and those below it. `wasted` is the role of all in a failed attempt, and otherwise `work`.
  int emit(int index, int parent, Role wasted) {
    const Draft& draft = drafts_[index];
    const size_t at = requests_.nodes.size();
    const int self =
        add_node({.span = draft.span, .path = draft.path, .role = wasted == Role::work ? role_of(draft) : wasted},
                 {.start = draft.start, .end = draft.end, .parent = parent, .awaited = draft.awaited});
    if (requests_.nodes[at].role == Role::call) {
      requests_.nodes[at].call = static_cast<int>(requests_.calls.size());
      settle_first_token(requests_.calls.emplace_back(call_of(index, intervals_[self])), intervals_[self]);
    }
    double covered = 0;
    double covered_until = intervals_[self].start;
    const auto cover = [&](int child) {
      const traces::Interval& inner = intervals_[child];
      if (!inner.awaited) return;
      covered += std::max(0.0, inner.end - std::max(inner.start, covered_until));
      covered_until = std::max(covered_until, inner.end);
      intervals_[self].streams |= inner.streams;
    };
    size_t retry = 0;
    const Draft* failed = nullptr;
    for (size_t i = 0; i < draft.children.size(); ++i) {
      const Draft& child = drafts_[draft.children[i]];
      const auto waste = [&] { return failed->throttled ? Role::throttled : Role::retried; };
      if (failed && i == retry) {
        if (const double from = std::max(failed->end, drafts_[draft.children[i - 1]].start);
            child.start > from + kOverlapMs) {
          const bool pause_has_span = drafts_[draft.children[i - 1]].start >= failed->end - kOverlapMs;
          const double since = pause_has_span ? std::min(drafts_[draft.children[i - 1]].end, child.start) : from;
          cover(add_node({.path = failed->path, .role = waste(), .own = static_cast<float>(child.start - since)},
                         {.start = since, .end = child.start, .parent = self}));
        }
        failed = nullptr;
      }
      if (!failed && (retry = retry_of(draft.children, i)) > 0) failed = &child;
      const bool in_vain = failed && (failed == &child || child.start >= failed->end - kOverlapMs);
      if (in_vain) drafts_[draft.children[i]].path = failed->path;
      cover(emit(draft.children[i], self, in_vain ? waste() : wasted));
    }
    requests_.nodes[at].own = static_cast<float>(intervals_[self].end - intervals_[self].start - covered);
    return self;
  }

  // Some recorders give a reply that came at once its end as the first token's time.
  static void settle_first_token(Call& call, traces::Interval& interval) {
    const double duration = interval.end - interval.start;
    if (call.first_token) call.first_token = std::min(*call.first_token, duration);
    if (call.first_token >= 0.98 * duration && call.output_tokens.value_or(1) >= 8 &&
        duration - *call.first_token < 0.05 * *call.output_tokens) {
      call.first_token.reset();
      call.first_token_at_end = call.streamed == true;
      call.streamed = false;
    }
    interval.streams = call.streamed.value_or(call.first_token.has_value());
  }

  size_t sends_during(const traces::Interval& call) const {
    const auto from = std::ranges::upper_bound(sends_, call.start);
    return static_cast<size_t>(std::max(from, std::ranges::lower_bound(sends_, call.end - kOverlapMs)) - from);
  }

  static void place_first_token(Request& request, double moment) {
    const std::vector<traces::Stretch> path = request.timeline.critical_path(0, moment);
    if (path.empty() || moment > request.timeline[0].end) return;
    const traces::Interval& span = request.timeline[path.back().span];
    request.shown_in = {path.back().span, (moment - span.start) / (span.end - span.start)};
    request.delivery = moment < request.timeline[0].end - closing_slack(0) ? Delivery::streamed : Delivery::whole;
    request.delivery_seen = true;
  }

  // Where the traces do not show what the user got, a later call is the reply unless it only adds a little to an
  // earlier one that was streamed, as a title or a list of further questions does.
  bool is_afterthought(const Request& request, int earlier, int later) const {
    const traces::Timeline& timeline = request.timeline;
    const Call& first = requests_.calls[requests_.node(request, earlier).call];
    const Call& second = requests_.calls[requests_.node(request, later).call];
    const double ratio = first.output_tokens > 0 && second.output_tokens
                             ? 1.0 * *second.output_tokens / *first.output_tokens
                             : (timeline[later].end - timeline[later].start) /
                                   std::max(1.0, timeline[earlier].end - timeline[earlier].start);
    if (!timeline[earlier].streams || ratio >= (timeline[later].streams ? 0.4 : 2)) return false;
    for (int i = earlier + 1; i < later && timeline[later].streams; ++i) {
      const Span* span = requests_.node(request, i).span;
      if (span && (span->kind == SpanKind::tool || span->kind == SpanKind::retrieval)) return false;
    }
    return true;
  }

  // The reply is the last call on the critical path before the user's first token, or that the user saw being streamed,
  // or else that is no afterthought.
  void find_reply(Request& request) {
    constexpr size_t kSendsOfAStream = 3;
    const traces::Timeline& timeline = request.timeline;
    const auto first_token_of = [](const Span& span) {
      return span.kind != SpanKind::model && span.call.first_token ? run::Ms(span.start + *span.call.first_token)
                                                                   : std::nullopt;
    };
    const run::Ms received = trace_.caller ? first_token_of(*trace_.caller) : std::nullopt;
    run::Ms stated = first_token_of(trace_.spans.front());
    if (!stated && sends_.size() < 2) stated = received;
    const run::Ms shown = stated ? stated : received;
    bool was_sent = false;
    for (const traces::Stretch& stretch : timeline.critical_path(0, timeline[0].end)) {
      const traces::Interval& call = timeline[stretch.span];
      if (requests_.node(request, stretch.span).role != Role::call) continue;
      if (shown && call.start >= *shown) {
        request.shown_before_calls = request.reply < 0;
        break;
      }
      const bool is_sent = stated || sends_during(call) >= kSendsOfAStream;
      const bool must_guess = !is_sent && !was_sent && request.reply >= 0;
      const bool stays = must_guess ? is_afterthought(request, request.reply, stretch.span) : was_sent && !is_sent;
      request.reply_guessed = must_guess && timeline[request.reply].streams && stays == call.streams;
      if (!stays) request.reply = stretch.span;
      was_sent |= is_sent;
    }
    if (request.reply < 0) {
      if (shown) place_first_token(request, received.value_or(*shown));
      return;
    }
    const traces::Interval& reply = timeline[request.reply];
    Call& call = requests_.calls[requests_.node(request, request.reply).call];
    request.delivery_seen = stated || !sends_.empty();
    // The first message of a reply is its head.
    run::Ms seen = stated;
    if (!seen && sends_.size() > 1) {
      const auto send =
          std::upper_bound(sends_.begin() + 1, sends_.end(), reply.start + call.first_token.value_or(0) - kOverlapMs);
      seen = send == sends_.end() ? reply.end : *send;
    }
    if (!seen && reply.streams && call.first_token) seen = reply.start + *call.first_token_received;
    if (seen >= reply.end - kOverlapMs && reply.end - reply.start - call.first_token.value_or(0) > closing_slack(0)) {
      request.delivery = Delivery::whole;
    } else if (seen) {
      if (!call.first_token) call.first_token = std::clamp(*seen - reply.start, 0.0, reply.end - reply.start);
      request.delivery = Delivery::streamed;
      request.lag = std::max(0.0, *seen - reply.start - *call.first_token);
      request.lag_outside = std::max(0.0, received.value_or(*seen) - *seen);
    } else if (reply.streams) {
      request.delivery = call.first_token ? Delivery::streamed : Delivery::estimated;
    } else if (call.streamed == false) {
      request.delivery = Delivery::whole;
    }
  }

  const traces::Trace& trace_;
  Requests& requests_;
  std::vector<Draft> drafts_;
  std::vector<double> sends_;
  std::vector<traces::Interval> intervals_;
};

}  // namespace

bool is_throttled(const Span& span) { return span.http_status == 429; }

bool has_failed(const Span& span) { return span.failed || is_throttled(span) || span.http_status >= 500; }

Requests::Requests(const traces::TraceSet& set) : stages(set), left_out(set.left_out) {
  size_t spans = 0;
  for (const traces::Trace& trace : set.traces) spans += trace.spans.size();
  all.reserve(set.traces.size());
  nodes.reserve(spans);
  for (const traces::Trace& trace : set.traces) all.push_back(RequestBuilder(trace, all.size(), *this).build());
}

const traces::TextSketch* Requests::input(const Node& of) const {
  return of.call >= 0 ? calls[of.call].input : of.span ? if_recorded(of.span->input) : nullptr;
}

const traces::TextSketch* Requests::output(const Node& of) const {
  return of.call >= 0 ? calls[of.call].output : of.span ? if_recorded(of.span->output) : nullptr;
}

}  // namespace miser::isolate::application
