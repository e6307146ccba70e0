#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/run/statistics.h"
#include "core/run/units.h"
#include "loop/isolate/application/proposals.h"

namespace miser::isolate::application {
namespace {

constexpr size_t kItemsToShorten = 5;
constexpr double kLeastShareToShorten = 0.08;
constexpr double kLeastCacheableTokens = 100;

// Builds the proposals for one stage and cause.
class CostProposer {
 public:
  CostProposer(const Subject& subject, const BudgetItem& item, std::vector<Proposal>& proposals)
      : subject_(subject),
        requests_(subject.requests),
        item_(item),
        resource_(subject.resource_of(item.node)),
        proposals_(proposals) {}

  void propose() {
    switch (item_.cost.cause) {
      case Cause::application:
        if (!nodes_of_stage(Role::retried).empty()) fix_retries();
        shorten_stage();
        if (resource_ && requests_.nodes[item_.node].span->parent >= 0) hedge();
        break;
      case Cause::prefill:
        reuse_prefix();
        halve("trim_documents", Part::prefill, "prompt_factor",
              "Halve the prompt of {}: retrieve fewer or shorter documents, or cut the history.");
        break;
      case Cause::decode:
        halve("less_reasoning", Part::reasoning, "reasoning_factor",
              "Halve the reasoning tokens of {}, with a lower reasoning effort.");
        halve("shorter_replies", Part::decode, "output_factor",
              "Halve the replies of {}: ask for brevity, or lower max_tokens.");
        break;
      case Cause::network:
        shorten_path();
        break;
      case Cause::queue:
        more_slots();
        break;
      case Cause::cold_start:
        keep_warm();
        break;
      case Cause::jitter:
        hedge();
        break;
      case Cause::rate_limit:
        without_attempts("raise_rate_limit", Role::throttled,
                         "Raise the rate limit that {} runs into, or spread its calls over more keys or providers, so "
                         "that none gets a 429.");
        break;
      case Cause::errors:
        without_attempts("fix_retries", Role::retried, "Fix what makes {} fail.");
        break;
      default:
        break;
    }
  }

 private:
  Proposal& add(std::string lever, std::string advice, double merit, double error) {
    return proposals_.emplace_back(Proposal{.lever = std::move(lever),
                                            .advice = std::move(advice),
                                            .change = {.stage = stage()},
                                            .merit = merit,
                                            .error = error});
  }

  const std::string& stage() const { return item_.cost.stage; }
  const Parts& parts(size_t node) const { return subject_.costs.parts[node]; }
  Parts& edit(Proposal& proposal, size_t node) const {
    return proposal.parts.try_emplace(node, parts(node)).first->second;
  }

  std::vector<size_t> nodes_of_stage(Role role) const {
    std::vector<size_t> nodes;
    for (size_t i = 0; i < requests_.nodes.size(); ++i) {
      if (requests_.nodes[i].role == role && requests_.stage(requests_.nodes[i]) == item_.stage) nodes.push_back(i);
    }
    return nodes;
  }

  std::vector<const Visit*> visits_of_stage() const {
    std::vector<const Visit*> visits;
    for (size_t i = 0; resource_ && i < resource_->visits.size(); ++i) {
      if (requests_.stage(requests_.nodes[resource_->visits[i].node]) == item_.stage)
        visits.push_back(&resource_->visits[i]);
    }
    return visits;
  }

  // How wrong a gain may be that rests on one term of the fit.
  double error_of(size_t term) const {
    const Node& node = requests_.nodes[item_.node];
    if (term == TokenFit::kPrompt && node.call >= 0 && requests_.calls[node.call].prefill) return 0.12;
    if (!resource_ || resource_->fit.ms[term] <= 0) return 1;
    return std::min(1.0, std::hypot(0.06, 1.645 * resource_->fit.errors[term] / resource_->fit.ms[term]));
  }

  void shorten_stage() {
    const bool is_root = requests_.path(requests_.nodes[item_.node]).parent < 0;
    Proposal& proposal = add(
        "shorten_stage",
        is_root ? fmt::format(
                      "Halve the time that {} spends outside its child spans; a span around that code would name it.",
                      stage())
                : fmt::format("Halve the time of {}.", stage()),
        1, 0.05);
    proposal.change.amounts = {{"time_factor", 0.5}};
    const run::Ms timeout = find_timeout();
    for (const size_t node : nodes_of_stage(Role::work)) {
      if (timeout && subject_.resource_of(node) == resource_ && parts(node).total() >= *timeout) continue;
      edit(proposal, node)[Part::work] /= 2;
      edit(proposal, node)[Part::jitter] /= 2;
    }
    if (timeout) shorten_timeout(*timeout);
  }

  // Many calls take just as long as the longest, and many others far less. A faster stage would not change the former.
  run::Ms find_timeout() const {
    std::vector<double> times;
    for (const Visit* visit : visits_of_stage()) times.push_back(visit->head.ms);
    if (times.empty()) return std::nullopt;
    const double longest = *run::percentile(times, 98);
    const double from = 0.99 * longest - closing_slack(0);
    const auto cut_off = std::ranges::count_if(times, [&](double ms) { return ms >= from; });
    const auto near = std::ranges::count_if(times, [&](double ms) { return ms >= 0.9 * from; });
    const auto far_less = std::ranges::count_if(times, [&](double ms) { return ms < 0.7 * from; });
    const bool piles_up = cut_off >= 5 && 20 * cut_off > std::ssize(times) && 5 * cut_off >= 4 * near;
    return piles_up && 5 * far_less > std::ssize(times) ? run::Ms(from) : std::nullopt;
  }

  void shorten_timeout(double timeout) {
    std::vector<double> cut_off;
    const std::vector<const Visit*> visits = visits_of_stage();
    for (const Visit* visit : visits) {
      if (visit->head.ms >= timeout) cut_off.push_back(visit->head.ms);
    }
    const double halved = std::round(*run::median(cut_off) / 2);
    Proposal& proposal =
        add("shorten_timeout",
            fmt::format("{} of the calls of {} end after just {}, as at a timeout. Give up on them after {}.",
                        run::format_share(static_cast<double>(cut_off.size()) / static_cast<double>(visits.size())),
                        stage(), run::format_ms(2 * halved), run::format_ms(halved)),
            1, 0.03);
    proposal.change.amounts = {{"timeout_ms", halved}};
    for (const Visit* visit : visits) {
      if (visit->head.ms > halved) edit(proposal, visit->node).scale(halved / visit->head.ms);
    }
  }

  void shorten_path() {
    const Role role = requests_.nodes[item_.node].role;
    if (role == Role::caller && subject_.awaits_first_token()) {
      add("stop_buffering",
          fmt::format("Make the proxy before {} pass each chunk on at once: turn off its compression and buffering (in "
                      "nginx, proxy_buffering off).",
                      stage()),
          kHarmless, 0.03)
          .unbuffered = true;
    }
    Proposal& proposal =
        add("move_closer",
            fmt::format("Halve the time on the way to {} and back: serve from nearer, keep connections open, or take a "
                        "slow proxy out of the path.",
                        stage()),
            1, 0.05);
    proposal.change.amounts = {{"time_factor", 0.5}};
    for (const size_t node : nodes_of_stage(role == Role::caller ? role : Role::transport)) {
      edit(proposal, node)[Part::work] /= 2;
      edit(proposal, node)[Part::jitter] /= 2;
    }
  }

  void halve(std::string lever, Part part, std::string amount, fmt::format_string<const std::string&> advice) {
    const bool timed = part == Part::decode && requests_.calls[requests_.nodes[item_.node].call].first_token;
    Proposal& proposal = add(std::move(lever), fmt::format(advice, stage()), 1,
                             timed ? 0.08 : error_of(part == Part::prefill ? TokenFit::kPrompt : TokenFit::kOutput));
    proposal.change.amounts = {{std::move(amount), 0.5}};
    for (const size_t node : nodes_of_stage(Role::call)) {
      Parts& changed = edit(proposal, node);
      // What varies after the first token varies with the reply's length.
      const float kept = 1 - changed[part] / 2 / std::max(1e-3f, changed[Part::decode] + changed[Part::reasoning]);
      if (part != Part::prefill) {
        changed[Part::stall] *= kept;
        changed[Part::slowdown] *= kept;
      }
      changed[part] /= 2;
    }
  }

  // Prompts may share text that the server reads anew each time: because they begin differently, or it has no cache.
  void reuse_prefix() {
    std::vector<const Visit*> visits = visits_of_stage();
    // An agent's later turns hit the cache whatever their start, so only the calls that read much count.
    std::vector<double> read;
    for (const Visit* visit : visits) read.push_back(visit->prompt - visit->cached);
    const double much = 0.5 * run::percentile(std::move(read), 90).value_or(0);
    std::erase_if(visits, [&](const Visit* visit) { return visit->prompt - visit->cached < much; });
    std::vector<double> displaced;
    std::vector<double> uncached;
    std::vector<double> fresh;
    for (const Visit* visit : visits) {
      const bool reported = requests_.calls[requests_.nodes[visit->node].call].cached_tokens.has_value();
      displaced.push_back(visit->repeatable - std::max(visit->shared_start, visit->cached));
      uncached.push_back(reported && visit->cached == 0 ? visit->shared_start : 0);
      fresh.push_back(visit->prompt - visit->cached);
    }
    const double least = std::max(kLeastCacheableTokens, 0.4 * run::median(fresh).value_or(0));
    const double movable = run::percentile(displaced, 25).value_or(0);
    const double shared = run::percentile(uncached, 25).value_or(0);
    if (std::max(movable, shared) < least) return;
    const bool moves = movable >= shared;
    const double tokens = std::round(*run::median(moves ? displaced : uncached));
    Proposal& proposal =
        moves ? add("stable_prefix",
                    fmt::format("The prompts of {} share about {} tokens, but begin differently. Move what changes, "
                                "such as a time or an id, to the end, so that the prefix cache holds the rest.",
                                stage(), tokens),
                    kHarmless, 0)
              : add("prefix_cache",
                    fmt::format("The prompts of {} begin with the same {} tokens or so, yet none is cached. Turn the "
                                "server's prefix cache on.",
                                stage(), tokens),
                    1, 0);
    proposal.error = std::hypot(error_of(TokenFit::kPrompt), 0.05);
    proposal.change.amounts = {{"cached_tokens", tokens}};
    // One prompt's estimate is coarse, and the shared text is the same in all.
    std::vector<double> estimates;
    for (const Visit* visit : visits) estimates.push_back(moves ? visit->repeatable : visit->shared_start);
    const double common = *run::median(std::move(estimates));
    for (const Visit* visit : visits) {
      // The sampled shingles miss a short part that changes, and no cache holds a prompt's last block.
      const double reused = std::min(common, 0.97 * visit->prompt);
      if (reused <= visit->cached) continue;
      edit(proposal, visit->node)[Part::prefill] *=
          static_cast<float>((visit->prompt - reused) / (visit->prompt - visit->cached));
    }
  }

  void more_slots() {
    if (!resource_) return;
    // The most that would be open at once if none waited.
    std::vector<std::pair<double, int>> events;
    for (const Visit& visit : resource_->visits) {
      const double waited = parts(visit.node)[Part::queue] + parts(visit.node)[Part::slowdown];
      events.insert(events.end(), {{visit.start, 1}, {std::max(visit.start, visit.end - waited), -1}});
    }
    std::ranges::sort(events);
    int open = 0;
    int needed = resource_->slots.value_or(1) + 1;
    for (const auto& [at, step] : events) needed = std::max(needed, open += step);
    const std::string now = resource_->slots ? fmt::format("; it now takes {} at a time", *resource_->slots) : "";
    Proposal& proposal =
        add("more_slots",
            fmt::format("Give {} the capacity for {} calls at once at full speed, with more {}{}.", stage(), needed,
                        resource_->is_model ? "slots or replicas" : "workers or connections", now),
            kHarmless, resource_->slots || resource_->states_queue ? 0.08 : 0.25);
    proposal.change.amounts = {{"slots", needed}};
    for (const Visit& visit : resource_->visits) {
      edit(proposal, visit.node)[Part::queue] = 0;
      edit(proposal, visit.node)[Part::slowdown] = 0;
    }
  }

  void keep_warm() {
    if (!resource_) return;
    const std::string how = resource_->cold_after
                                ? fmt::format("raise its keep-alive, or call it more often than every {}",
                                              run::format_ms(resource_->cold_after))
                                : "call it once before the first request";
    Proposal& proposal = add("keep_warm", fmt::format("Keep what {} calls warm: {}.", stage(), how), kHarmless, 0.03);
    for (const Visit& visit : resource_->visits) edit(proposal, visit.node)[Part::cold] = 0;
  }

  // A second copy is sent if the first has shown nothing by a deadline, and takes its luck from another call.
  void hedge() {
    const std::vector<const Visit*> visits = visits_of_stage();
    if (visits.size() < 10) return;
    std::vector<double> heads;
    for (const Visit* visit : visits) heads.push_back(visit->head.ms - parts(visit->node)[Part::jitter]);
    const double deadline = std::ceil((1.25 * *run::percentile(heads, 95) + 3 * resource_->fit.noise) / 10) * 10;
    const auto late = std::ranges::count_if(visits, [&](const Visit* visit) { return visit->head.ms > deadline; });
    const double late_share = static_cast<double>(late) / static_cast<double>(visits.size());
    const bool is_model = resource_->is_model;
    Proposal& proposal = add("hedge",
                             fmt::format("Send a second copy of a call of {} that has not answered after {}, and take "
                                         "the first to answer. That is {} more calls{}.",
                                         stage(), run::format_ms(deadline), run::format_share(late_share),
                                         is_model ? "" : ", and needs them to be safe to repeat"),
                             is_model ? kHarmless : 0.5, 0.08);
    proposal.change.amounts = {{"after_ms", deadline}};
    // Taking the others' luck in the order of its size gives the copies its true spread, even in a small set.
    std::vector<float> luck;
    for (const Visit* visit : visits) luck.push_back(parts(visit->node)[Part::jitter]);
    std::ranges::sort(luck);
    double place = 0;
    for (const Visit* visit : visits) {
      if (visit->head.ms <= deadline) continue;
      place = std::fmod(place + 0.381966, 1);
      float& jitter = edit(proposal, visit->node)[Part::jitter];
      jitter = std::min(
          jitter, static_cast<float>(deadline) + luck[static_cast<size_t>(place * static_cast<double>(luck.size()))]);
    }
  }

  void fix_retries() {
    without_attempts("fix_retries", Role::retried,
                     "Fix what makes attempts of {} fail, so that none is repeated or backs off.");
  }

  void without_attempts(std::string lever, Role role, fmt::format_string<const std::string&> advice) {
    Proposal& proposal = add(std::move(lever), fmt::format(advice, stage()), kHarmless, 0.03);
    // One limit or fault usually strikes every stage that calls the same server.
    for (size_t i = 0; i < requests_.nodes.size(); ++i) {
      if (requests_.nodes[i].role == role) edit(proposal, i) = {};
    }
  }

  const Subject& subject_;
  const Requests& requests_;
  const BudgetItem& item_;
  const Resource* resource_;
  std::vector<Proposal>& proposals_;
};

}  // namespace

std::vector<Proposal> propose_for_costs(const Subject& subject, const Budget& budget) {
  std::vector<Proposal> proposals;
  for (const BudgetItem& item : std::span(budget.items).first(std::min(budget.items.size(), kItemsToShorten))) {
    // Shorter replies would not make a token faster.
    if (subject.limit && subject.limit->metric == run::Metric::tpot && item.cost.cause != Cause::queue) continue;
    if (item.cost.share >= kLeastShareToShorten || &item == &budget.leader())
      CostProposer(subject, item, proposals).propose();
  }
  return proposals;
}

}  // namespace miser::isolate::application
