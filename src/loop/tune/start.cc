#include "loop/tune/start.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "app/common_settings.h"
#include "app/gateway/gateway.h"
#include "app/models/local_model.h"
#include "app/models/model_settings.h"
#include "app/models/onnx_model.h"
#include "app/models/service_settings.h"
#include "app/models/warm_prompts.h"
#include "app/server/policy_settings.h"
#include "app/server/server_settings.h"
#include "core/base/log.h"
#include "core/base/words.h"
#include "loop/loadtest/flags.h"
#include "loop/loadtest/plan.h"
#include "loop/measure/client/address.h"
#include "loop/measure/client/discovery.h"
#include "loop/tune/application/flags.h"
#include "loop/tune/results.h"
#include "serving/server/server.h"

namespace miser::tune {
namespace {

Result<ServerOptions> server_options_of(const Config& config, const std::string& model_name) {
  const Settings settings = Settings::of(config.values);
  MISER_ASSIGN(const app::Policies policies, app::read_policies(settings));
  ServerOptions server_options{.context = policies.context_of(model_name),
                               .response_cache = policies.responses != nullptr,
                               .cache_sampled = policies.cache_sampled};
  MISER_ASSIGN(server_options.engine, app::service_options(settings, 0));
  app::apply_engine_settings(settings, server_options.engine, server_options.limits);
  MISER_ASSIGN(std::vector<app::WarmPrompt> warm, app::read_warm_prompts(settings.list(app::kWarm)));
  for (app::WarmPrompt& each : warm) server_options.warm.push_back(std::move(each.prompt));
  return server_options;
}

// The options of the deployment's own server.
server::Options listening_for(const Deployment& deployment, const app::Policies& policies) {
  return {.responses = policies.responses,
          .on_ending = [reused = deployment.reused](const server::RequestInfo&, const server::RequestResult& ending) {
            if (ending.finished && api::was_reused(ending.finished->cache)) ++*reused;
          }};
}

Result<Deployment> served(Deployment deployment, const app::Policies& policies) {
  MISER_ASSIGN(auto server, server::Server::listen(listening_for(deployment, policies)));
  deployment.models = {deployment.service};
  server->ready(deployment.models);
  deployment.url = server->http().url();
  deployment.server = std::move(server);
  return deployment;
}

Result<Deployment> deploy_locally(const Config& config, bool quiet) {
  const Settings settings = Settings::of(config.values);
  MISER_ASSIGN(const runner::Options service, app::service_options(settings, 0));
  MISER_ASSIGN(const app::Policies policies, app::read_policies(settings));
  MISER_ASSIGN(const std::vector<app::WarmPrompt> warm, app::read_warm_prompts(settings.list(app::kWarm)));
  Deployment deployment;
  const auto instrument = [&](std::unique_ptr<api::Executor> model) {
    auto executor = std::make_unique<InstrumentedExecutor>(std::move(model));
    deployment.executor = executor.get();
    return executor;
  };
  MISER_ASSIGN(auto engine, app::load_engine(config.model, settings, service, {.quiet = quiet, .wrap = instrument}));
  MISER_TRY(app::check_models_of(warm, {engine->card().name}));
  MISER_TRY(app::check_models_of(policies, {engine->card().name}));
  MISER_TRY(app::pin(warm, *engine));
  deployment.input_processor = &engine->input_processor();
  MISER_ASSIGN(deployment.service, app::with_policies(std::move(engine), policies));
  return served(std::move(deployment), policies);
}

Result<Deployment> deploy_onnx(const Config& config, bool quiet) {
  const Settings settings = Settings::of(config.values);
  MISER_ASSIGN(const runner::Options service, app::service_options(settings, 0));
  MISER_ASSIGN(const hub::LocalModel model, app::find_model(config.model, hub::Need::everything));
  Deployment deployment;
  MISER_ASSIGN(deployment.service, app::load_onnx(model, settings, service, quiet));
  return served(std::move(deployment), {});
}

SettingList engine_tunables() {
  return base::concat({app::engine_settings(), app::service_settings(), app::policy_settings(), {&app::kWarm}});
}

Status name_models(const std::vector<std::string>& models, Start& start) {
  MISER_ASSIGN(const hub::LocalModel first, app::find_model(models.front(), hub::Need::everything));
  start.config.model = models.front();
  for (const std::string& model : std::span(models).subspan(1)) {
    MISER_ASSIGN(const hub::LocalModel other, app::find_model(model, hub::Need::everything));
    const bool has_alias = model.starts_with(other.name + "=");
    start.other_models.push_back(first.name + "=" + model.substr(has_alias ? other.name.size() + 1 : 0));
  }
  return {};
}

constexpr Setting kSmallModel{
    .name = "small-model",
    .type = takes::text("ID"),
    .help = "A faster model at the same URL, to which the gateway may send what it is sure of."};

SettingList gateway_tunables() {
  return base::concat({{&app::kUpstream}, app::gateway_settings(), app::service_settings(), app::policy_settings()});
}

Result<Deployment> deploy_gateway(const Config& config) {
  struct Running {
    std::unique_ptr<server::Server> server;
    std::unique_ptr<app::Gateway> gateway;
  };
  const Settings settings = Settings::of(config.values);
  app::Gateway::Plan plan;
  MISER_ASSIGN(plan.policies, app::read_policies(settings));
  MISER_ASSIGN(plan.routing, app::read_routing(settings.list(app::kUpstream), settings));
  const auto running = std::make_shared<Running>();
  Deployment deployment;
  MISER_ASSIGN(running->server, server::Server::listen(listening_for(deployment, plan.policies)));
  MISER_ASSIGN(running->gateway, app::Gateway::open(*running->server, {}));
  MISER_TRY(running->gateway->adopt(std::move(plan)));
  for (const auto& model : running->gateway->models()) {
    if (model->card().name != config.model) continue;
    deployment.url = running->server->http().url();
    deployment.service = model;
    deployment.models = running->gateway->models();
    deployment.server = running;
    return deployment;
  }
  return failure(ErrorKind::unavailable, "no upstream serves the model {}", base::excerpt(config.model));
}

// The config names where a key is, and never holds one.
Result<std::string> key_option(const std::string& url, const Settings& settings) {
  const Result<net::Url> parts = net::Url::parse(url);
  if (parts.ok() && !parts->password.empty())
    return failure(ErrorKind::usage, "a password in the URL would end up in the config; use --api-key-variable");
  if (settings.has(loadtest::kApiKeyVariable)) return " key-env=" + settings.text(loadtest::kApiKeyVariable);
  if (parts.ok() && parts->site() == "https://api.anthropic.com") return " key-env=ANTHROPIC_API_KEY";
  return parts.ok() && parts->site() == "https://api.openai.com" ? " key-env=OPENAI_API_KEY" : "";
}

// The gateway's entry for a URL that speaks `api`, or else the API that the URL ends in. The gateway knows Messages and
// Responses by their routes, and takes Ollama's base address.
Result<std::string> upstream_entry(const std::string& url, std::optional<measure::Api> api, const Settings& settings) {
  MISER_ASSIGN(const std::string key, key_option(url, settings));
  if (!api) api = measure::api_of_url(url);
  if (!api || !is_native(*api)) return url + key;
  MISER_ASSIGN(const measure::Address address, measure::Address::of({.url = url, .api = *api}));
  if (api != measure::Api::ollama) return address.route().text() + key;
  return address.at_root("").url.text() + key + " provider=ollama";
}

// Takes the NAME off "NAME=URL"; empty if there is none.
std::string take_alias(std::string& operand) {
  const size_t equals = operand.substr(0, operand.find("://")).find('=');
  if (equals == std::string::npos) return "";
  return std::exchange(operand, operand.substr(equals + 1)).substr(0, equals);
}

Result<measure::ServerFacts> ask_upstream(const std::string& entry, const std::string& model) {
  Result<upstream::Spec> spec = upstream::Spec::parse(entry);
  if (!spec.ok()) return spec.error().within("the upstream");
  measure::Target target = {.url = spec->url.text(), .model = spec->name.empty() ? model : spec->model};
  target.api = measure::api_of_url(target.url).value_or(measure::Api::chat);
  if (target.api == measure::Api::ollama)
    return failure(ErrorKind::usage, "give Ollama's base address; the gateway then uses its own routes");
  if (!is_native(target.api)) {
    const bool is_ollama = spec->provider != nullptr && spec->provider->name == "ollama";
    target.api = is_ollama ? measure::Api::ollama : measure::Api::chat;
  }
  if (spec->key_header.empty()) {
    target.key = spec->key;
  } else {
    target.headers.push_back(spec->key_header + ": " + spec->key);
  }
  return measure::discover(target);
}

// From the file, the model is the first that its gateway would serve.
Result<std::string> first_model(const Config& config, const measure::ServerFacts& facts) {
  MISER_ASSIGN(const app::Routing routing,
               app::read_routing(config.list(app::kUpstream.name), Settings::of(config.values)));
  if (!routing.routes.empty()) return routing.routes.front().name;
  return routing.upstreams.front().name.empty() ? facts.endpoint.model : routing.upstreams.front().name;
}

// llama-server's id for a model is a path, which may hold anything.
std::string named_entry(const std::string& name, const std::string& entry, const std::string& model) {
  const bool is_plain = model.find_first_of(" \t") == std::string::npos;
  return fmt::format("{}={}{}", name, entry, is_plain && name != model ? " model=" + model : "");
}

}  // namespace

SettingList tunable_settings() { return base::concat({engine_tunables(), app::onnx_settings()}); }

ServerFactory local_factory(bool of_onnx) {
  const auto loaded = std::make_shared<std::set<std::string>>();
  if (!of_onnx) {
    return {
        SettingSpace(engine_tunables()),
        [loaded](const Config& config) { return deploy_locally(config, !loaded->insert(config.speed_key()).second); },
        server_options_of};
  }
  return {SettingSpace(base::concat({app::onnx_settings(), app::service_settings(), app::backend_settings()})),
          [loaded](const Config& config) { return deploy_onnx(config, !loaded->insert(config.model).second); }};
}

Status fill_start(const SettingList& flags, const Settings& settings, const std::string& path, Start& start) {
  const auto is_typed = [&](const Setting* setting) { return setting != &app::kSlo && settings.typed(*setting); };
  for (const Setting* setting : tunable_settings()) {
    if (!is_typed(setting) || std::ranges::count(flags, setting) > 0) continue;
    return failure(ErrorKind::usage, "--{} does not apply to what is being tuned", setting->name);
  }
  MISER_ASSIGN(Settings::Given file, Settings::read_file(path, start.keys.own, start.keys.foreign));
  if (start.config.model.empty() && !file[std::string(app::kModels.name)].empty()) {
    return failure(ErrorKind::usage, "{} has local models, but the tuning of a gateway is for its upstreams", path);
  }
  if (!path.empty()) {
    MISER_ASSIGN(std::vector<base::ConfigEntry> entries, base::read_config_file(path));
    for (base::ConfigEntry& entry : entries) {
      entry.key = Setting{.name = entry.key}.key();
      std::erase(entry.comments, kGivenComment);
      if (entry.comments.empty()) entry.comments = {"As it was."};
      if (entry.key != app::kModels.key() && !entry.values.empty()) start.entries.push_back(std::move(entry));
    }
  }
  for (const Setting* setting : start.factory.space.settings()) {
    const std::string name(setting->name);
    const bool typed = is_typed(setting);
    start.config.values[name] = typed                 ? settings.list(*setting)
                                : file.contains(name) ? file[name]
                                                      : base::split(setting->preset, ',');
    if (!typed) continue;
    std::erase_if(start.entries, [&](const base::ConfigEntry& entry) { return entry.key == setting->key(); });
    start.entries.push_back({.key = setting->key(),
                             .values = settings.list(*setting),
                             .is_list = setting->type.kind == Setting::Kind::list,
                             .comments = {std::string(kGivenComment)}});
  }
  return {};
}

Result<Start> local_start(std::vector<std::string> models, const Settings& settings, const std::string& path,
                          const app::ConfigKeys& keys) {
  MISER_ASSIGN(Settings::Given file, Settings::read_file(path, keys.own, keys.foreign));
  const std::vector<std::string> in_file = file[std::string(app::kModels.name)];
  if (in_file.size() > 1) {
    return failure(ErrorKind::usage, "{} serves {} models, but a tuning is for a server of one", path, in_file.size());
  }
  if (models.empty()) models = in_file;
  if (models.empty() && !path.empty()) models.emplace_back(app::kDefaultModel);
  if (models.empty())
    return failure(ErrorKind::usage, "MODEL is missing; name one or a URL, or a deployment with --config");
  const bool of_onnx = std::ranges::any_of(models, app::is_onnx);
  if (of_onnx && models.size() > 1)
    return failure(ErrorKind::usage, "an ONNX model is tuned alone, since made-up tensors say nothing of quality");

  Start start = {.keys = keys, .factory = local_factory(of_onnx), .config = {models.front()}};
  start.entries.push_back({.key = app::kModels.key(), .values = {models.front()}, .is_list = true});
  SettingList flags = start.factory.space.settings();
  if (of_onnx) std::erase_if(flags, [](const Setting* each) { return each->name == "isa"; });
  MISER_TRY(fill_start(flags, settings, path, start));
  if (!of_onnx) MISER_TRY(server_options_of(start.config, ""));
  MISER_TRY(name_models(models, start));
  return start;
}

int settle_port(const Settings& settings, Start& start) {
  const SettingList address = app::address_settings();
  const Setting* const own = *std::ranges::find(address, kModelPort.name, &Setting::name);
  if (settings.has(kModelPort))
    std::erase_if(start.entries, [&](const base::ConfigEntry& entry) { return entry.key == own->key(); });
  if (std::ranges::count(start.entries, own->key(), &base::ConfigEntry::key) == 0) {
    start.entries.push_back(
        {.key = own->key(),
         .values = {settings.has(kModelPort) ? settings.list(kModelPort).front() : std::string(own->preset)},
         .comments = {"The application calls its model here."}});
  }
  const std::string& port = std::ranges::find(start.entries, own->key(), &base::ConfigEntry::key)->values.front();
  return base::parse_number<int>(port).value_or(0);
}

SettingList remote_tuning_settings() { return {&loadtest::kModel, &loadtest::kApiKeyVariable, &kSmallModel}; }

Result<Start> remote_start(const std::vector<std::string>& urls, const Settings& settings, const std::string& path,
                           const app::ConfigKeys& keys) {
  Start start = {.command = "edge",
                 .keys = keys,
                 .factory = {.space = SettingSpace(gateway_tunables()), .deploy = deploy_gateway}};
  MISER_TRY(fill_start(app::policy_settings(), settings, path, start));
  const std::string given = settings.text_or_empty(loadtest::kModel);
  std::vector<std::string> entries;
  std::string alias;
  // With an application, --api is the application's.
  const bool has_application = settings.has(kApplication);
  const auto api = has_application ? std::nullopt : measure::api_named(settings.text_or_empty(loadtest::kApi));
  for (std::string url : urls) {
    const std::string name = take_alias(url);
    if (!entries.empty() && name != alias)
      return failure(ErrorKind::usage, "the URLs are replicas, so they need the same NAME= or none");
    alias = name;
    MISER_ASSIGN(entries.emplace_back(), upstream_entry(url, api, settings));
  }
  std::vector<std::string>& upstreams = start.config.values.at(std::string(app::kUpstream.name));
  if (urls.empty() && (settings.has(kSmallModel) || settings.has(loadtest::kApiKeyVariable))) {
    return failure(ErrorKind::usage, "--small-model and --api-key-variable need a URL; a config has its own upstreams");
  }
  MISER_ASSIGN(const measure::ServerFacts facts,
               ask_upstream(urls.empty() ? upstreams.front() : entries.front(), given));
  start.upstream = facts.endpoint;
  if (urls.empty()) {
    MISER_ASSIGN(start.config.model, given.empty() ? first_model(start.config, facts) : given);
    return start;
  }
  const std::string& model = facts.endpoint.model;
  if (model.empty()) return failure(ErrorKind::usage, "the server lists no model; name one with --model");
  start.config.model = model.find_first_of(" \t=>") == std::string::npos ? model : "default";
  if (!alias.empty()) start.config.model = alias;
  // An application may call the server's other models too, such as one that embeds. An entry without a name serves all.
  const bool serves_all = has_application && facts.models.size() > 1;
  const bool needs_name =
      !serves_all || settings.has(kSmallModel) || std::ranges::count(facts.models, start.config.model) == 0;
  upstreams.clear();
  for (const std::string& entry : entries) {
    if (needs_name) upstreams.push_back(named_entry(start.config.model, entry, model));
    if (serves_all) upstreams.push_back(entry);
    if (settings.has(kSmallModel))
      start.small_upstreams.push_back(named_entry("small", entry, settings.text(kSmallModel)));
  }
  std::erase_if(start.entries, [](const base::ConfigEntry& entry) { return entry.key == app::kUpstream.key(); });
  start.entries.insert(
      start.entries.begin(),
      {.key = app::kUpstream.key(), .values = upstreams, .is_list = true, .comments = {std::string(kGivenComment)}});
  base::log("each run sends the workload to {}, at whatever that costs", facts.endpoint.url);
  return start;
}

}  // namespace miser::tune
