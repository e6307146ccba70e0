#include <algorithm>
#include <csignal>

#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/gateway.h"
#include "cli/served_models.h"
#include "cli/server_process.h"
#include "cli/server_settings.h"
#include "cli/service_settings.h"
#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/words.h"
#include "serving/server/keys.h"

namespace miser::cli {
namespace {

constexpr int kMaxEdgeOperands = 1024;
constexpr auto kTendEvery = std::chrono::milliseconds(100);
constexpr auto kWatchEvery = std::chrono::seconds(1);

std::vector<std::string> operands_of_kind(std::vector<std::string> operands, bool upstreams,
                                          const base::Settings& settings) {
  std::erase_if(operands, [&](const std::string& operand) { return upstream::is_upstream(operand) != upstreams; });
  return operands.empty() ? settings.list(upstreams ? kUpstream : kModels) : operands;
}

// A rule about something that is not there is a mistake, or would turn every request of a key away.
Status check_names(const Routing& routing, const std::vector<std::string>& keys) {
  MISER_ASSIGN(const std::vector<server::Keys::Account> accounts, server::check_keys(keys));
  for (const policy::Route& route : routing.routes) {
    for (const std::string& name : route.keys) {
      if (std::ranges::count(accounts, name, &api::Account::name) > 0) continue;
      return failure(ErrorKind::usage, "the route {} is for a key with name={}, and there is none",
                     base::excerpt(route.text), name);
    }
  }
  for (const auto& account : accounts) {
    const auto is_served = [&](const std::string& region) {
      return std::ranges::count(routing.upstreams, region, &upstream::Spec::region) > 0;
    };
    if (account->regions.empty() || std::ranges::any_of(account->regions, is_served)) continue;
    base::log("API key {} is for {}, and no upstream has such a region", account->tenant,
              base::join(account->regions, ", "));
  }
  return {};
}

// A running gateway, which follows its files.
class Edge {
 public:
  Edge(std::vector<std::string> operands, const base::Settings& settings)
      : operands_(std::move(operands)), first_(settings), current_(settings) {}

  Status run() {
    MISER_ASSIGN(const std::vector<std::string> keys, api_keys(first_));
    MISER_ASSIGN(policies_, read_policies(first_));
    MISER_TRY(connect_shared_store(first_, policies_));
    MISER_TRY(plan_of(first_, keys));
    MISER_ASSIGN(const runner::Options service, service_options(first_, static_cast<int>(keys.size())));
    MISER_ASSIGN(server_, listen_as_set(first_, keys, policies_));
    MISER_ASSIGN(gateway_, load_or_exit(*server_, [&]() -> Result<std::unique_ptr<Gateway>> {
                   MISER_ASSIGN(auto locals,
                                load_served(operands_of_kind(operands_, false, first_), first_, service, policies_));
                   MISER_ASSIGN(auto gateway, Gateway::open(*server_, std::move(locals)));
                   MISER_ASSIGN(Gateway::Plan plan, plan_of(first_, keys));
                   MISER_TRY(gateway->adopt(std::move(plan)));
                   return gateway;
                 }));
    watched_ = watched_text();
    base::log("ready at {}", server_->http().url());
    int number = 0;
    for (base::TimePoint look_at; (number = signals_.wait(kTendEvery)) == 0 || number == SIGHUP; gateway_->tend()) {
      if (number == 0 && base::Clock::now() < look_at) continue;
      look_at = base::Clock::now() + kWatchEvery;
      follow_files(number == SIGHUP);
    }
    shut_down(*server_, number, current_);
    return {};
  }

 private:
  Result<Gateway::Plan> plan_of(const base::Settings& settings, const std::vector<std::string>& keys) const {
    const std::vector<std::string> upstreams = operands_of_kind(operands_, true, settings);
    if (upstreams.empty())
      return failure(ErrorKind::usage, "UPSTREAM is missing; give a URL such as http://10.0.0.5:8080");
    Gateway::Plan plan = {.policies = policies_};
    MISER_ASSIGN(plan.routing, read_routing(upstreams, settings));
    MISER_TRY(check_names(plan.routing, keys));
    MISER_TRY(reread_contexts(settings, plan.policies));
    return plan;
  }

  // By content, since Kubernetes swaps a link and an editor may keep the time. Keys are part of it.
  std::string watched_text() const {
    const Result<std::string> config = first_.file().empty() ? std::string() : base::read_text_file(first_.file());
    const Result<std::vector<std::string>> keys = api_keys(current_);
    std::string text = (config.ok() ? *config : "") + (keys.ok() ? base::join(*keys, "\n") : "");
    for (const std::string& item : operands_of_kind(operands_, true, current_)) {
      if (const auto spec = upstream::Spec::parse(item); spec.ok()) text += spec->key;
    }
    return text;
  }

  // A change counts once it has been seen twice, so that a file is not read while it is being written.
  void follow_files(bool now) {
    const std::string text = watched_text();
    const bool is_settled = std::exchange(last_seen_, text) == text;
    if (!now && (text == watched_ || !is_settled)) return;
    watched_ = text;
    const Status status = reload();
    status.ok() ? base::log("reloaded")
                : base::log("not reloaded, so the earlier config holds: {}", status.error().message);
  }

  Status reload() {
    MISER_ASSIGN(base::Settings settings, first_.reread());
    MISER_ASSIGN(const std::vector<std::string> keys, api_keys(settings));
    if (keys.empty() && server_->has_keys())
      return failure(ErrorKind::usage, "it has no API key, and opening the server takes a restart");
    MISER_ASSIGN(Gateway::Plan plan, plan_of(settings, keys));
    MISER_TRY(gateway_->adopt(std::move(plan)));
    MISER_TRY(server_->replace_keys(keys));
    tell_of_restart(settings);
    current_ = std::move(settings);
    return {};
  }

  void tell_of_restart(const base::Settings& settings) const {
    std::vector<const base::Setting*> live = {&kUpstream};
    for (const auto& group : {gateway_settings(), context_settings(), live_server_settings()})
      live.insert(live.end(), group.begin(), group.end());
    if (operands_of_kind(operands_, false, first_).empty())
      std::ranges::copy(queue_settings(), std::back_inserter(live));
    for (const auto& [name, values] : settings.values()) {
      if (values == first_.values().at(name) || std::ranges::count(live, name, &base::Setting::name) > 0) continue;
      base::log("the change of {} waits for a restart", base::Setting{.name = name}.key());
    }
  }

  const Signals signals_{true};
  const std::vector<std::string> operands_;
  const base::Settings& first_;
  base::Settings current_;
  Policies policies_;
  std::unique_ptr<server::Server> server_;
  std::unique_ptr<Gateway> gateway_;
  std::string watched_;
  std::string last_seen_;
};

}  // namespace

Command edge_command() {
  std::vector<const base::Setting*> settings = {&kUpstream};
  std::ranges::copy(gateway_settings(), std::back_inserter(settings));
  std::ranges::copy(serve_command().settings, std::back_inserter(settings));
  settings.push_back(&kModels);
  return {.name = "edge",
          .summary = "Be a gateway in front of OpenAI-compatible servers and local models.",
          .operand = "UPSTREAM",
          .max_operands = kMaxEdgeOperands,
          .settings = std::move(settings),
          .run = [](const std::vector<std::string>& operands, const base::Settings& given) {
            return Edge(operands, given).run();
          }};
}

}  // namespace miser::cli
