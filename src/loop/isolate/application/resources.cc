#include "loop/isolate/application/resources.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "core/run/statistics.h"
#include "loop/isolate/application/delays.h"

namespace miser::isolate::application {
namespace {

constexpr double kBytesPerToken = 4;
constexpr size_t kMostResources = 200;
constexpr size_t kEnoughAlone = 10;

// A wait for a lock or a pool is a gap in its span, and what holds the lock is the child that follows. So a span with
// children is visited from its longest gap to the end of that child.
std::vector<std::pair<double, double>> visited_times(const traces::Timeline& timeline) {
  const std::vector<traces::Interval>& spans = timeline.spans();
  struct Gap {
    double covered_until = 0;
    double longest = -1;
  };
  std::vector<Gap> gaps(spans.size());
  std::vector<std::pair<double, double>> times(spans.size());
  const auto offer = [&](size_t span, double gap_end, double end) {
    if (gap_end - gaps[span].covered_until <= gaps[span].longest) return;
    gaps[span].longest = gap_end - gaps[span].covered_until;
    times[span] = {std::min(gaps[span].covered_until, end), end};
  };
  for (size_t i = 0; i < spans.size(); ++i) {
    gaps[i].covered_until = spans[i].start;
    if (i == 0 || !spans[i].awaited) continue;
    const auto parent = static_cast<size_t>(spans[i].parent);
    offer(parent, spans[i].start, spans[i].end);
    gaps[parent].covered_until = std::max(gaps[parent].covered_until, spans[i].end);
  }
  for (size_t i = 0; i < spans.size(); ++i) offer(i, spans[i].end, spans[i].end);
  return times;
}

// Calls are grouped by their model, and other nodes by their span's name. Only the costliest become resources.
void find_resources(const Requests& requests, Costs& costs) {
  std::map<std::pair<bool, std::string_view>, int> known;
  std::vector<int> of_path(2 * requests.stages.path_count(), -1);  // an HTTP span may have its owner's path
  std::vector<std::pair<double, bool>> groups;                     // the time of each, and whether it is a model
  const auto group_of = [&](bool is_model, std::string_view name) {
    const auto [entry, is_new] = known.try_emplace({is_model, name}, static_cast<int>(groups.size()));
    if (is_new) groups.emplace_back(0, is_model);
    return entry->second;
  };
  double all = 0;
  for (size_t i = 0; i < requests.nodes.size(); ++i) {
    const Node& node = requests.nodes[i];
    int& group = costs.resource_of[i];
    if (node.role == Role::call) {
      group = group_of(true, requests.calls[node.call].model);
    } else if (node.role == Role::caller) {
      group = group_of(false, node.span->name);
    } else if (node.role == Role::work) {
      // One name can stand for unlike work, as "POST" does under different tools.
      const CallPath& path = requests.path(node);
      const bool is_http = node.span->kind == traces::SpanKind::http;
      int& known_group = of_path[2 * node.path + (is_http ? 1 : 0)];
      if (known_group < 0 && (path.library_made || is_http)) {
        known_group = static_cast<int>(groups.size());
        groups.emplace_back(0, false);
      }
      if (known_group < 0) known_group = group_of(false, path.name);
      group = known_group;
    }
    if (group < 0) continue;
    groups[group].first += node.own;
    all += node.own;
  }
  std::vector<int> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int group) { return groups[group].first; });
  std::vector<int> resource_of_group(groups.size(), -1);
  for (const int group : std::span(order).first(std::min(order.size(), kMostResources))) {
    if (!groups[group].second && groups[group].first < 0.002 * all) continue;
    resource_of_group[group] = static_cast<int>(costs.resources.size());
    costs.resources.push_back({.is_model = groups[group].second});
  }
  for (int& index : costs.resource_of) index = index < 0 ? -1 : resource_of_group[index];
}

void collect_visits(const Requests& requests, Costs& costs) {
  for (const Request& request : requests.all) {
    const double origin = request.trace->started - requests.all.front().trace->started;
    const auto times = visited_times(request.timeline);
    for (size_t i = 0; i < times.size(); ++i) {
      const size_t node = request.first + i;
      if (costs.resource_of[node] < 0) continue;
      costs.resources[costs.resource_of[node]].visits.push_back({.node = node,
                                                                 .start = origin + times[i].first,
                                                                 .end = origin + times[i].second,
                                                                 .head = {{1, 0, 0}, requests.nodes[node].own}});
    }
  }
  for (Resource& resource : costs.resources) std::ranges::stable_sort(resource.visits, {}, &Visit::start);
}

std::optional<double> tokens_in(std::optional<int> count, const traces::TextSketch* text) {
  if (count) return std::max(0, *count);
  return text ? std::optional(text->bytes / kBytesPerToken) : std::nullopt;
}

// Reasoning that is not streamed comes before the first token, which is then about as late as that many tokens take.
bool streams_reasoning(const Requests& requests, const Resource& resource) {
  int votes = 0;
  for (const Visit& visit : resource.visits) {
    const Node& node = requests.nodes[visit.node];
    const Call& call = requests.calls[node.call];
    if (!call.first_token || !(call.reasoning_tokens > 0) || !(call.output_tokens > call.reasoning_tokens)) continue;
    const double per_token = (node.own - *call.first_token) / (*call.output_tokens - *call.reasoning_tokens);
    votes += *call.first_token < 0.5 * per_token * *call.reasoning_tokens ? 1 : -1;
  }
  return votes > 0;
}

// Sets how much of each prompt an earlier one began with, and how much of it the stage's last prompt had anywhere.
void compare_prompts(const Requests& requests, Resource& resource) {
  std::unordered_map<uint32_t, const traces::TextSketch*> by_prefix;
  std::unordered_map<int, const traces::TextSketch*> last_of_stage;
  for (Visit& visit : resource.visits) {
    const Node& node = requests.nodes[visit.node];
    const traces::TextSketch* input = requests.input(node);
    if (!input) continue;
    if (const auto* last = std::exchange(last_of_stage[requests.stage(node)], input)) {
      visit.repeatable = visit.prompt * traces::share_found(*input, *last);
    }
    const traces::TextSketch* earlier = nullptr;
    double length = 0;
    for (size_t i = 0; i < input->prefixes().size(); ++i) {
      if (const auto* other = std::exchange(by_prefix[input->prefixes()[i]], input)) {
        earlier = other;
        length = static_cast<double>(traces::TextSketch::kShortestPrefix << i);
      }
    }
    if (!earlier) continue;
    const double share =
        std::clamp(traces::share_found(*input, *earlier), length / input->bytes, 2 * length / input->bytes);
    visit.shared_start = visit.prompt * std::min(share, 1.0);
  }
}

double misfit(const Resource& resource) {
  const TokenFit fit = fit_visits(resource.visits, std::vector<double>(resource.visits.size()));
  double sum = 0;
  for (const Visit& visit : resource.visits) sum += std::abs(visit.head.ms - fit.of(visit.head));
  return sum;
}

// A server may have a prefix cache and not report its hits. It shows in that the new part of each prompt explains the
// times much better than all of it.
void infer_cache_hits(Resource& resource) {
  if (std::ranges::none_of(resource.visits, [](const Visit& visit) { return visit.shared_start > 0.2 * visit.prompt; }))
    return;
  const auto assume = [&](bool hits) {
    for (Visit& visit : resource.visits) {
      visit.cached = hits ? visit.shared_start : 0;
      visit.head.amounts[TokenFit::kPrompt] = visit.prompt - visit.cached;
    }
  };
  const double without = misfit(resource);
  assume(true);
  if (misfit(resource) > 0.7 * without) assume(false);
}

// Some instrumentation counts reasoning among the output tokens and not by itself. It shows in replies whose text is
// far too short for their tokens.
void infer_reasoning(Requests& requests, Resource& resource) {
  constexpr double kMostTokensPerByte = 0.75;  // of text; a table of numbers comes near it
  std::vector<double> densities;
  for (const Visit& visit : resource.visits) {
    const Call& call = requests.calls[requests.nodes[visit.node].call];
    if (call.reasoning_tokens > 0) return;
    if (call.output && call.output_tokens) densities.push_back(1.0 * *call.output_tokens / call.output->bytes);
  }
  if (2 * densities.size() <= resource.visits.size() || *run::median(densities) < kMostTokensPerByte) return;
  resource.infers_reasoning = true;
  for (const Visit& visit : resource.visits) {
    Call& call = requests.calls[requests.nodes[visit.node].call];
    if (!call.output || !call.output_tokens) continue;
    call.reasoning_tokens = std::max(0, *call.output_tokens - static_cast<int>(call.output->bytes / kBytesPerToken));
  }
}

void describe_calls(Requests& requests, Resource& resource) {
  const auto call_of = [&](const Visit& visit) -> Call& { return requests.calls[requests.nodes[visit.node].call]; };
  std::vector<double> prompts;
  std::vector<double> outputs;
  for (const Visit& visit : resource.visits) {
    const Call& call = call_of(visit);
    if (const auto tokens = tokens_in(call.prompt_tokens, call.input)) prompts.push_back(*tokens);
    if (const auto tokens = tokens_in(call.output_tokens, call.output)) outputs.push_back(*tokens);
    resource.states_queue |= call.queue.has_value();
  }
  resource.knows_prompts = 2 * prompts.size() > resource.visits.size();
  resource.knows_outputs = 2 * outputs.size() > resource.visits.size();
  const double usual_prompt = run::median(std::move(prompts)).value_or(0);
  const double usual_output = run::median(std::move(outputs)).value_or(0);
  infer_reasoning(requests, resource);
  const bool reasoning_streamed = streams_reasoning(requests, resource);
  bool reports_hits = false;
  for (Visit& visit : resource.visits) {
    Call& call = call_of(visit);
    call.reasoning_streamed = reasoning_streamed && call.first_token;
    visit.prompt = tokens_in(call.prompt_tokens, call.input).value_or(usual_prompt);
    visit.cached = std::clamp<double>(call.cached_tokens.value_or(0), 0, visit.prompt);
    reports_hits |= visit.cached > 0;
    const double output = tokens_in(call.output_tokens, call.output).value_or(usual_output);
    visit.head.amounts = {1, visit.prompt - visit.cached, output};
    if (!call.first_token) continue;
    const double hidden = reasoning_streamed ? 0 : std::clamp<double>(call.reasoning_tokens.value_or(0), 0, output);
    visit.tail = {{0, 0, std::max(0.0, output - hidden - 1)}, visit.head.ms - *call.first_token};
    visit.head = {{1, visit.prompt - visit.cached, hidden}, *call.first_token};
  }
  compare_prompts(requests, resource);
  if (!reports_hits) infer_cache_hits(resource);
}

// The waits that the server stated, or that a limit on slots explains.
std::vector<double> find_waits(const Requests& requests, Resource& resource) {
  resource.slots = find_slots(resource.visits);
  std::vector<double> waits =
      resource.slots ? waits_for_slots(resource.visits, *resource.slots) : std::vector<double>(resource.visits.size());
  for (size_t i = 0; i < waits.size(); ++i) {
    const Node& node = requests.nodes[resource.visits[i].node];
    if (node.call >= 0) waits[i] = requests.calls[node.call].queue.value_or(waits[i]);
    waits[i] = std::clamp(waits[i], 0.0, std::max(0.0, resource.visits[i].head.ms));
  }
  return waits;
}

// Fits the visits that had the resource to themselves, if they are enough and resemble the rest.
TokenFit fit_undisturbed(const Resource& resource, std::span<const double> waits, std::span<const double> overlap) {
  std::vector<Visit> alone;
  for (size_t i = 0; i < overlap.size(); ++i) {
    if (overlap[i] < kAloneBelow && waits[i] == 0) alone.push_back(resource.visits[i]);
  }
  const TokenFit of_all = fit_visits(resource.visits, waits);
  if (alone.size() < kEnoughAlone || alone.size() == overlap.size()) return of_all;
  const TokenFit of_alone = fit_visits(alone, std::vector<double>(alone.size()));
  double all_ms = 0;
  double alone_ms = 0;
  for (const Visit& visit : resource.visits) {
    all_ms += of_all.of(visit.head) + of_all.of(visit.tail);
    alone_ms += of_alone.of(visit.head) + of_alone.of(visit.tail);
  }
  return alone_ms < 0.9 * all_ms && alone_ms > 0.2 * all_ms ? of_alone : of_all;
}

// By visit: how many times the fit its stage takes even in its faster calls. Stages may differ in what the tokens do
// not show, such as the server behind a model's name, or a grammar.
std::vector<double> paces_of_stages(const Requests& requests, const Resource& resource, std::span<const double> waits) {
  std::unordered_map<int, std::vector<double>> ratios;
  for (size_t i = 0; i < waits.size(); ++i) {
    const Visit& visit = resource.visits[i];
    const double expected = resource.fit.of(visit.head) + resource.fit.of(visit.tail);
    if (visit.open > 0 || expected <= 0) continue;
    ratios[requests.nodes[visit.node].path].push_back((visit.head.ms + visit.tail.ms - waits[i]) / expected);
  }
  std::unordered_map<int, double> by_path;
  for (auto& [path, values] : ratios) {
    if (ratios.size() > 1 && values.size() >= kEnoughAlone) by_path[path] = *run::percentile(std::move(values), 25);
  }
  std::vector<double> paces;
  for (const Visit& visit : resource.visits) {
    const auto pace = by_path.find(requests.nodes[visit.node].path);
    paces.push_back(pace == by_path.end() || !resource.is_model ? 1 : std::max(1.0, pace->second));
  }
  return paces;
}

// Divides what remains of a call once its delays are taken out.
void divide_service(const Call& call, const Resource& resource, const Visit& visit, double head, double tail,
                    Parts& parts) {
  const double expected = resource.fit.of(visit.head);
  const auto term = [&](size_t i) {
    return expected > 0 ? head * resource.fit.ms[i] * visit.head.amounts[i] / expected : 0;
  };
  const double prefill = term(TokenFit::kPrompt);
  const double generated = term(TokenFit::kOutput);
  const double share =
      std::clamp(call.reasoning_tokens.value_or(0) / std::max(1.0, 1.0 * call.output_tokens.value_or(0)), 0.0, 1.0);
  const double reasoning = call.first_token && !call.reasoning_streamed ? generated : share * (generated + tail);
  parts[Part::prefill] = static_cast<float>(prefill);
  parts[Part::fixed] += static_cast<float>(std::max(0.0, head - prefill - generated));
  parts[Part::reasoning] = static_cast<float>(reasoning);
  parts[Part::decode] = static_cast<float>(generated + tail - reasoning);
  // The server's word goes before the fit.
  for (const Part unexplained : {Part::fixed, Part::jitter}) {
    const float stated = static_cast<float>(call.prefill.value_or(0)) - parts[Part::prefill];
    const float moved = std::max(0.0f, std::min(stated, parts[unexplained]));
    parts[unexplained] -= moved;
    parts[Part::prefill] += moved;
  }
}

void divide_visits(const Requests& requests, Resource& resource, std::vector<Parts>& all_parts) {
  const std::vector<Visit>& visits = resource.visits;
  const std::vector<double> overlap = measure_load(resource);
  const std::vector<double> waits = find_waits(requests, resource);
  resource.fit = fit_undisturbed(resource, waits, overlap);
  const std::vector<double> paces = paces_of_stages(requests, resource, waits);
  std::vector<double> early(visits.size());  // the excess before the first token, and after it
  std::vector<double> late(visits.size());
  for (size_t i = 0; i < visits.size(); ++i) {
    early[i] = std::max(waits[i], visits[i].head.ms - paces[i] * resource.fit.of(visits[i].head));
    if (visits[i].tail.amounts[TokenFit::kOutput] > 0) {
      late[i] = std::max(0.0, visits[i].tail.ms - paces[i] * resource.fit.of(visits[i].tail));
    }
  }
  const std::vector<double> cold = find_cold(resource, early);
  std::vector<double> queued(visits.size());
  std::vector<double> unexplained(visits.size());
  for (size_t i = 0; i < visits.size(); ++i) {
    // Where the slots were full, the order of service may differ from that of the starts, and all excess is waiting.
    const size_t rival = i + static_cast<size_t>(std::max(0, resource.slots.value_or(0) - visits[i].open));
    const bool crowded = resource.slots && !resource.states_queue && rival < visits.size() &&
                         visits[rival].start < visits[i].start + kTogetherMs;
    queued[i] = crowded ? early[i] - cold[i] : std::min(waits[i], early[i] - cold[i]);
    unexplained[i] = early[i] - cold[i] - queued[i];
  }
  const std::vector<double> early_load = find_load(resource, unexplained, overlap);
  const std::vector<double> late_load = find_load(resource, late, overlap);
  for (size_t i = 0; i < visits.size(); ++i) {
    const Node& node = requests.nodes[visits[i].node];
    Parts& parts = all_parts[visits[i].node] = {};
    parts[Part::cold] = static_cast<float>(cold[i]);
    parts[Part::queue] = static_cast<float>(queued[i] + early_load[i]);
    parts[Part::slowdown] = static_cast<float>(late_load[i]);
    parts[Part::stall] = static_cast<float>(late[i] - late_load[i]);
    // Variation is jitter only if the lengths are known that it does not follow.
    const bool unexplainable = resource.is_model && !resource.knows_outputs && !requests.calls[node.call].first_token;
    parts[unexplainable ? Part::fixed : Part::jitter] = static_cast<float>(unexplained[i] - early_load[i]);
    if (resource.is_model) {
      divide_service(requests.calls[node.call], resource, visits[i], visits[i].head.ms - early[i],
                     visits[i].tail.ms - late[i], parts);
    } else {
      parts[Part::work] = static_cast<float>(visits[i].head.ms - early[i]);
    }
  }
}

// An application that drops a model's streamed reasoning sends its first token about that much after the model's.
void find_hidden_reasoning(Requests& requests, Costs& costs) {
  for (Request& request : requests.all) {
    if (request.reply < 0 || !requests.calls[requests.node(request, request.reply).call].reasoning_streamed) continue;
    Parts& parts = costs.parts[request.first + static_cast<size_t>(request.reply)];
    request.hides_reasoning = parts[Part::reasoning] > 0 && request.lag > 0.5 * parts[Part::reasoning];
    if (!request.hides_reasoning) continue;
    const float reasoning = std::min(parts[Part::reasoning], static_cast<float>(request.lag));
    parts[Part::decode] += std::exchange(parts[Part::reasoning], reasoning) - reasoning;
    request.lag = std::max(0.0, request.lag - reasoning);
  }
}

}  // namespace

Costs divide_time(Requests& requests) {
  Costs costs{.parts = std::vector<Parts>(requests.nodes.size()),
              .resource_of = std::vector(requests.nodes.size(), -1)};
  for (size_t i = 0; i < requests.nodes.size(); ++i) {
    const Node& node = requests.nodes[i];
    const double head = node.call < 0 ? node.own : requests.calls[node.call].first_token.value_or(node.own);
    costs.parts[i][node.call < 0 ? Part::work : Part::fixed] = static_cast<float>(head);
    costs.parts[i][Part::decode] = static_cast<float>(node.own - head);
  }
  find_resources(requests, costs);
  collect_visits(requests, costs);
  for (Resource& resource : costs.resources) {
    if (resource.is_model) describe_calls(requests, resource);
    divide_visits(requests, resource, costs.parts);
  }
  find_hidden_reasoning(requests, costs);
  return costs;
}

}  // namespace miser::isolate::application
