#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

#include "core/base/words.h"
#include "loop/isolate/application/proposals.h"

namespace miser::isolate::application {
namespace {

using traces::SpanKind;
using traces::TextSketch;

constexpr size_t kMostTogether = 16;
constexpr size_t kMostTexts = 4;
constexpr double kSharedText = 0.3;  // of one text, found in another

// A child that takes a noticeable time, with the texts that went into it and came out of it.
struct Step {
  int node = 0;
  int path = 0;
  int ordinal = 0;  // among its siblings of the same path
  SpanKind kind = SpanKind::other;
  const Resource* model = nullptr;
  std::vector<const TextSketch*> inputs;
  std::vector<const TextSketch*> outputs;
};

enum class Link { independent, unseen, dependent };

// A framework's wrappers pass the whole state along, so only the texts of the calls inside them count.
Step step_at(const Subject& subject, const Request& request, int index) {
  const Requests& requests = subject.requests;
  Step step{.node = index, .path = requests.node(request, index).path};
  for (int i = index, end = subtree_end(request, index); i < end; ++i) {
    const Node& node = requests.node(request, i);
    if (!node.span || (node.role != Role::call && node.role != Role::work)) continue;
    const SpanKind kind = node.span->kind;
    if (node.role == Role::call) step.model = subject.resource_of(request.first + static_cast<size_t>(i));
    if (kind == SpanKind::chain || kind == SpanKind::agent || (kind == SpanKind::other && i > index)) continue;
    if (step.kind == SpanKind::other || (kind == SpanKind::model && step.kind != SpanKind::guardrail)) step.kind = kind;
    // A request's address adds nothing to the arguments of the span that made it.
    if (kind == SpanKind::http && !step.inputs.empty()) continue;
    if (const TextSketch* input = requests.input(node); input && step.inputs.size() < kMostTexts)
      step.inputs.push_back(input);
    if (const TextSketch* output = requests.output(node); output && step.outputs.size() < kMostTexts)
      step.outputs.push_back(output);
  }
  return step;
}

double most_found(const TextSketch& part, const std::vector<const TextSketch*>& wholes) {
  double most = 0;
  for (const TextSketch* whole : wholes) most = std::max(most, traces::share_found(part, *whole));
  return most;
}

std::string_view first_word(std::string_view name) { return name.substr(0, name.find_first_of(" _-.:/")); }

// Whether `later` uses what `earlier` made.
Link link_between(const Requests& requests, const Step& earlier, const Step& later) {
  // A model picks the tool that follows it, and reads whatever was fetched before it.
  if (earlier.kind == SpanKind::model && later.kind != SpanKind::model && later.kind != SpanKind::retrieval)
    return Link::dependent;
  if (later.kind == SpanKind::model && earlier.kind != SpanKind::model && earlier.kind != SpanKind::guardrail)
    return Link::dependent;
  if (earlier.kind == SpanKind::embedding && later.kind != SpanKind::embedding) return Link::dependent;
  if (later.kind == SpanKind::rerank || later.kind == SpanKind::guardrail) {
    if (earlier.kind != later.kind) return Link::dependent;
  }
  bool shown = !earlier.outputs.empty() && !later.inputs.empty();
  for (const TextSketch* output : earlier.outputs) {
    const double passed_on = most_found(*output, later.inputs);
    // Text that the earlier call was itself given may have come to the later one from anywhere.
    if (passed_on >= kSharedText + most_found(*output, earlier.inputs)) return Link::dependent;
    shown = shown && output->has_shingles() && passed_on < kSharedText;
  }
  bool same_inputs = !later.inputs.empty();
  for (const TextSketch* input : later.inputs) {
    const double known = most_found(*input, earlier.inputs);
    if (most_found(*input, earlier.outputs) >= kSharedText + known) return Link::dependent;
    same_inputs = same_inputs && std::ranges::count(earlier.inputs, input->digest, &TextSketch::digest) > 0;
    shown = shown && input->has_shingles();
  }
  if (shown || same_inputs) return Link::independent;
  // Without texts, only calls of one sort are likely to be independent: three tools, or fetch_this and fetch_that.
  if (earlier.kind != later.kind) return Link::dependent;
  // One agent hands over to the next.
  if (requests.stages.path(later.path).kind == SpanKind::agent) return Link::dependent;
  if (earlier.kind == SpanKind::tool || earlier.kind == SpanKind::retrieval || earlier.kind == SpanKind::guardrail)
    return Link::unseen;
  const CallPath& a = requests.stages.path(earlier.path);
  const CallPath& b = requests.stages.path(later.path);
  if (earlier.kind == SpanKind::model && (a.library_made || b.library_made)) return Link::dependent;
  return first_word(a.name) == first_word(b.name) ? Link::unseen : Link::dependent;
}

// The children of one parent that ran one after another.
struct Series {
  const Request* request = nullptr;
  int parent_path = 0;
  std::vector<Step> steps;
};

std::vector<Series> find_series(const Subject& subject) {
  std::vector<Series> found;
  for (const Measured* measured : sampled(subject.ranked)) {
    const Request& request = *measured->request;
    const double noticeable = std::max(5.0, 0.005 * (request.timeline[0].end - request.timeline[0].start));
    std::map<int, Series> by_parent;
    std::map<std::pair<int, int>, int> ordinals;
    for (int i = 1; i < request.size(); ++i) {
      const traces::Interval& span = request.timeline[i];
      const Node& node = subject.requests.node(request, i);
      if (!span.awaited || span.end - span.start < noticeable || node.role == Role::throttled ||
          node.role == Role::retried)
        continue;
      Series& series =
          by_parent.try_emplace(span.parent, Series{&request, subject.requests.node(request, span.parent).path})
              .first->second;
      series.steps.push_back(step_at(subject, request, i));
      series.steps.back().ordinal = ordinals[{span.parent, node.path}]++;
    }
    for (auto& [parent, series] : by_parent) {
      if (series.steps.size() > 1) found.push_back(std::move(series));
    }
  }
  return found;
}

using PairKey = std::array<int, 4>;
PairKey key_of(const Step& earlier, const Step& later) {
  return {earlier.path, earlier.ordinal, later.path, later.ordinal};
}

// One request's texts can hide a dependency or suggest one by chance, so each pair is judged by all requests.
std::map<PairKey, Link> find_links(const Requests& requests, const std::vector<Series>& all) {
  std::map<PairKey, std::map<Link, int>> votes;
  for (const Series& series : all) {
    for (size_t later = 1; later < series.steps.size(); ++later) {
      for (size_t earlier = later - std::min(later, kMostTogether); earlier < later; ++earlier) {
        const Step& a = series.steps[earlier];
        const Step& b = series.steps[later];
        ++votes[key_of(a, b)][link_between(requests, a, b)];
      }
    }
  }
  std::map<PairKey, Link> links;
  for (auto& [key, count] : votes) {
    const Link otherwise = count[Link::unseen] > count[Link::independent] ? Link::unseen : Link::independent;
    links[key] =
        2 * count[Link::dependent] > count[Link::independent] + count[Link::unseen] ? Link::dependent : otherwise;
  }
  return links;
}

// A server that already makes calls wait would only queue these too.
bool is_full(const Resource* model) { return model && (model->slots || model->ms_per_open > 0); }

struct Gathering {
  Proposal proposal;
  std::map<std::string, double> ms_by_stage;
  std::vector<std::string> order;
  double saved = 0;
  size_t links = 0;
  size_t unseen = 0;
  bool untried_server = false;
};

void gather(const Subject& subject, const Series& series, const std::map<PairKey, Link>& links, Gathering& gathering) {
  const Requests& requests = subject.requests;
  const traces::Timeline& timeline = series.request->timeline;
  const auto note = [&](const Step& step) {
    const std::string& name = requests.stages.name(requests.stages.path(step.path).stage);
    if (!gathering.ms_by_stage.contains(name)) gathering.order.push_back(name);
    gathering.ms_by_stage[name] += timeline[step.node].end - timeline[step.node].start;
  };
  size_t first = 0;
  for (size_t i = 1; i < series.steps.size(); ++i) {
    const Step& step = series.steps[i];
    const Step& last = series.steps[i - 1];
    const double pause = timeline[step.node].start - timeline[last.node].end;
    // Work between two calls may be what joins them.
    Link link = i - first < kMostTogether && pause > -traces::kOverlapMs &&
                        pause < 4 * closing_slack(timeline[last.node].end - timeline[last.node].start)
                    ? Link::independent
                    : Link::dependent;
    for (const Step& member : std::span(series.steps).subspan(first, i - first)) {
      if (link == Link::dependent) break;
      // The last of a varying number of calls may be the one that gathers their results.
      const bool gathers =
          i + 1 == series.steps.size() && step.model && link_between(requests, member, step) == Link::dependent;
      const bool barred = gathers || (member.model == step.model && is_full(step.model));
      link = std::max(link, barred ? Link::dependent : links.at(key_of(member, step)));
    }
    if (link == Link::dependent) {
      first = i;
      continue;
    }
    if (first == i - 1) note(last);
    note(step);
    gathering.proposal.starts_with[series.request->first + static_cast<size_t>(step.node)] = series.steps[first].node;
    gathering.saved += std::min(timeline[step.node].end - timeline[step.node].start,
                                timeline[last.node].end - timeline[last.node].start);
    ++gathering.links;
    gathering.unseen += link == Link::unseen ? 1 : 0;
    gathering.untried_server |=
        step.model && step.model == last.model && step.model->alone == step.model->visits.size();
  }
}

}  // namespace

std::vector<Proposal> propose_parallel_calls(const Subject& subject) {
  const std::vector<Series> all = find_series(subject);
  const std::map<PairKey, Link> links = find_links(subject.requests, all);
  std::map<int, Gathering> by_parent;
  for (const Series& series : all) gather(subject, series, links, by_parent[series.parent_path]);
  const auto best = std::ranges::max_element(by_parent, {}, [](const auto& each) { return each.second.saved; });
  if (best == by_parent.end() || best->second.links == 0) return {};

  Gathering& gathering = best->second;
  const bool unseen = 2 * gathering.unseen > gathering.links;
  gathering.order.resize(std::min(gathering.order.size(), kMostTogether));
  Proposal& proposal = gathering.proposal;
  proposal.lever = "parallelize";
  proposal.advice =
      fmt::format("The calls of {} run one after another{}. Start them together{}.", base::join(gathering.order, ", "),
                  unseen ? "" : ", and none is given what another returned",
                  unseen ? " if none needs another's result, which the traces hold too little text to show"
                  : gathering.untried_server ? ", if the server has slots for them"
                                             : "");
  proposal.change = {
      .stage = std::ranges::max_element(gathering.ms_by_stage, {}, [](const auto& each) { return each.second; })->first,
      .spans = gathering.order};
  proposal.merit = unseen ? 1 : kHarmless;
  proposal.rearranges = !unseen;
  proposal.may_gain_nothing = gathering.untried_server;
  return {std::move(proposal)};
}

}  // namespace miser::isolate::application
