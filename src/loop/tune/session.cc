#include "loop/tune/session.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "app/common_settings.h"
#include "app/models/onnx_model.h"
#include "core/base/config_file.h"
#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/machine.h"
#include "core/base/setting_table.h"
#include "core/base/settings.h"
#include "core/base/words.h"
#include "loop/loadtest/flags.h"
#include "loop/loadtest/loadtest.h"
#include "loop/loadtest/plan.h"
#include "loop/loadtest/progress.h"
#include "loop/measure/schedule.h"
#include "loop/report/terminal.h"
#include "loop/tune/application/flags.h"
#include "loop/tune/lab/journal.h"
#include "loop/tune/lab/lab.h"
#include "loop/tune/results.h"
#include "loop/tune/search/tuner.h"
#include "loop/tune/start.h"
#include "serving/upstream/spec.h"

namespace miser::tune {
namespace {

namespace fs = std::filesystem;
using base::ConfigEntry;

bool holds_secret(const ConfigEntry& entry) {
  constexpr std::array<std::string_view, 3> kSecretKeys = {"api_key", "header", "shared_store"};
  const auto has_credentials = [](const std::string& value) {
    return value.find_first_of("@?", value.find("://")) != std::string::npos;
  };
  return std::ranges::any_of(kSecretKeys, [&](std::string_view end) { return entry.key.ends_with(end); }) ||
         std::ranges::any_of(entry.values, has_credentials);
}

// Recognises the comments that tuning writes above a setting.
bool was_written_by_tuning(const ConfigEntry& entry) {
  return std::ranges::any_of(
      entry.comments, [](const std::string& line) { return line.starts_with(kCauseComment) || line == kGivenComment; });
}

// Others may not read a config with secrets, or one made from a config that they could not read. A file that is
// already closed to them keeps its mode, since its group may be the server's.
base::Readers readers_of(const std::string& path, const std::string& config, const Start& start) {
  const auto is_closed = [](const std::string& file) {
    std::error_code absent;
    return fs::exists(file, absent) &&
           (fs::status(file, absent).permissions() & fs::perms::others_all) == fs::perms::none;
  };
  const bool is_private = is_closed(config) || std::ranges::any_of(start.entries, holds_secret);
  return is_private && !is_closed(path) ? base::Readers::owner : base::Readers::as_before;
}

// Adds to `start` what the file at `path` says and tuning has no use for, such as its keys. Refuses a file with a
// setting that would be lost or changed without the user's asking. `config` is the file that tuning starts from, or
// empty.
Status carry_over(const std::string& path, const std::string& config, const Settings& settings, Start& start) {
  std::error_code absent;
  if (!fs::exists(path, absent)) return {};
  const bool in_place = fs::equivalent(path, config, absent);
  const auto refusal = [&](std::string_view why) {
    return failure(ErrorKind::usage, "-o {} would overwrite {}; {}name another file", path, why,
                   in_place ? "" : "start from it with --config, or ");
  };
  Result<std::vector<ConfigEntry>> entries = base::read_config_file(path);
  if (!entries.ok() || !Settings::read_file(path, start.keys.own, start.keys.foreign).ok())
    return refusal(fmt::format("a file that is no config of `miser {}`", start.command));

  for (ConfigEntry& entry : *entries) {
    std::string name = entry.key;
    std::ranges::replace(name, '_', '-');
    const Setting setting{.name = name};
    entry.key = setting.key();
    const auto kept = std::ranges::find(start.entries, entry.key, &ConfigEntry::key);
    const bool is_tuned = start.factory.space.has(name) || name == app::kModels.name;
    if (entry.values.empty() || (kept != start.entries.end() && kept->values == entry.values)) continue;
    if (!is_tuned && kept == start.entries.end()) {
      base::log("keeping {} of {}", entry.key, path);
      start.entries.push_back(std::move(entry));
      continue;
    }
    // A flag or a MODEL asks for the change. A URL does not ask to lose the other upstreams and their keys.
    const bool is_asked =
        (name != app::kSlo.name && settings.typed(setting)) || (name == app::kModels.name && entry.values.size() == 1);
    if (!is_asked && !(is_tuned && was_written_by_tuning(entry))) return refusal("its setting " + entry.key);
  }
  return {};
}

// A config that was there is also kept in the journal's folder.
Status write_config(const std::string& path, const std::string& config, const Tuning& tuning, const Start& start,
                    const Journal& journal) {
  std::error_code absent;
  const bool replaces = fs::exists(path, absent);
  const std::string copy = journal.path_of("replaced.yaml");
  if (replaces && !fs::exists(copy, absent)) {
    MISER_ASSIGN(const std::string earlier, base::read_text_file(path));
    MISER_TRY(base::write_file(copy, earlier, base::Readers::owner));
    base::log("the earlier {} is now {}", path, copy);
  }
  // A link stays a link.
  const std::string file = replaces && fs::is_symlink(path, absent) ? fs::canonical(path, absent).string() : path;
  MISER_TRY(base::write_file(file, tuned_config(tuning, start.entries), readers_of(path, config, start)));
  for (const auto& [name, values] : tuning.result.config.values) {
    const std::string variable = Setting{.name = name}.variable();
    if (values == start.config.values.at(name) || base::environment_variable(variable).empty()) continue;
    base::log("unset {} before serving: it would win over the file", variable);
  }
  return {};
}

constexpr double kTuningRunMs = 30'000;
constexpr int64_t kFewestTuningRequests = 20;
constexpr int64_t kMostTuningRequests = 200;
constexpr double kMostLoadFactor = 100;

constexpr Setting kMaxQualityLoss{.name = "max-quality-loss",
                                  .type = takes::text("SHARE"),
                                  .help =
                                      "How far accuracy, or else agreement with the untuned replies, may fall, such as "
                                      "2% for two points. Without it, no change may alter an answer."};
constexpr Setting kTimeBudget{
    .name = "time-budget",
    .type = takes::duration(0, measure::kMaxDurationMs),
    .preset = "1h",
    .help = "No further change is tried after this long. The last run and the confirmation come on top."};
constexpr Setting kTuningRequests{
    .name = "requests",
    .type = takes::integer("N", 1, 100'000),
    .help = "The requests of each run that tunes. Without it, those of half a minute, from 20 to 200."};
constexpr Setting kConfirmRequests{
    .name = "confirm-requests",
    .type = takes::integer("N", 1, 100'000),
    .preset = "100",
    .help = "How many unseen requests confirm the result, or make up each run of --predict."};
constexpr Setting kStartConfig{
    .name = "config",
    .type = takes::text("FILE"),
    .help = "The config of `miser serve` or `miser edge` to start from. Flags and variables win over it."};
constexpr Setting kTunedConfig{
    .name = "output",
    .type = takes::text("FILE"),
    .preset = "miser.yaml",
    .help = "Where to write the config. The runs and the report go into a new folder beside it.",
    .letter = 'o'};
constexpr Setting kPredict{
    .name = "predict",
    .type = takes::text("FACTORS"),
    .help = "Change nothing: measure once, and simulate these multiples of the load, such as 0.5,2,4."};

const SettingTable<Goal> kGoalTable = {
    {MISER_FIELD(max_quality_loss, loadtest::share_from), &kMaxQualityLoss},
    {MISER_FIELD(time_budget_ms), &kTimeBudget},
    {MISER_FIELD(requests), &kTuningRequests},
    {MISER_FIELD(confirm_requests), &kConfirmRequests},
};

// The settings as `miser measure` would have them, which has some that tuning has not.
Settings as_measurement(const Settings& settings) {
  Settings::Given values = settings.values();
  for (const Setting* setting : loadtest::measure_settings(loadtest::Probes::no))
    values.try_emplace(std::string(setting->name));
  values[std::string(loadtest::kColdRequests.name)] = {"0"};
  // The gateway has the upstream's key and its model.
  for (const Setting* setting : remote_tuning_settings()) values[std::string(setting->name)] = {};
  if (!settings.has(kApplication)) {
    for (const Setting* setting : application_settings()) values[std::string(setting->name)] = {};
    // Ollama's API is spoken only behind the gateway.
    if (settings.text_or_empty(loadtest::kApi) == "ollama") values[std::string(loadtest::kApi.name)] = {};
    return Settings::of(std::move(values));
  }
  values[std::string(loadtest::kModel.name)] = settings.list(kApplicationModel);
  values[std::string(loadtest::kApiKeyVariable.name)] = settings.list(kApplicationKeyVariable);
  return Settings::of(std::move(values));
}

// A variable may be meant for another command, as MISER_PORT is, so only a flag is refused.
Status check_application_flags(const Settings& settings) {
  if (settings.has(kApplication)) {
    for (const Setting* setting : {&kPredict, &loadtest::kHourlyPrice}) {
      if (!settings.has(*setting)) continue;
      return failure(ErrorKind::usage, "--{} needs the simulator, which cannot run an application", setting->name);
    }
    const bool lacks_key = settings.has(kApplicationKeyVariable) &&
                           base::environment_variable(settings.text(kApplicationKeyVariable)).empty();
    if (lacks_key) return failure(ErrorKind::usage, "the variable that --application-key-variable names is not set");
    return {};
  }
  for (const Setting* setting : application_settings()) {
    if (settings.is_on(*setting) && base::environment_variable(setting->variable()).empty())
      return failure(ErrorKind::usage, "--{} needs --application", setting->name);
  }
  return {};
}

// At most half of a file, so that the rest stays unseen.
Result<int64_t> usual_requests(measure::Load load, const measure::Workload& workload) {
  load.requests.reset();
  load.duration = kTuningRunMs;
  MISER_ASSIGN(load, measure::with_length(load, workload));
  const int64_t timely =
      std::clamp(load.requests.value_or(2 * kFewestTuningRequests), kFewestTuningRequests, kMostTuningRequests);
  const int64_t half = std::max(workload.size().value_or(2 * timely) / 2, kFewestTuningRequests / 2);
  return std::max(std::min(timely, half), int64_t{4} * load.concurrency);
}

Result<Goal> goal_from(const Settings& settings, const measure::Plan& plan, const measure::Workload& workload) {
  if (!plan.slo) return failure(ErrorKind::usage, "--slo is missing; give a target such as chat or ttft.p95=600ms");
  MISER_ASSIGN(Goal goal, kGoalTable.read(settings, {.slo = *plan.slo}));
  if (!settings.has(kTuningRequests)) {
    MISER_ASSIGN(goal.requests, usual_requests(plan.load, workload));
  }
  goal.verdict_requests = std::min(goal.slo.requests_needed(plan.load.cancel_share), measure::kMaxRequests);
  if (!settings.typed(kConfirmRequests)) {
    goal.confirm_requests =
        std::max({goal.confirm_requests, int64_t{4} * plan.load.concurrency, goal.verdict_requests});
  }
  if (goal.confirm_requests < plan.load.concurrency) {
    return failure(ErrorKind::usage, "--confirm-requests {} is too few for --concurrency {}", goal.confirm_requests,
                   plan.load.concurrency);
  }
  if (const auto size = workload.size()) goal.conversations = *size - workload.options().skip;
  return goal;
}

Result<std::vector<double>> load_factors(const Settings& settings) {
  std::vector<double> factors;
  if (!settings.has(kPredict)) return factors;
  for (const std::string& word : base::split(settings.text(kPredict), ',')) {
    factors.push_back(base::parse_number<double>(word).value_or(0));
  }
  if (factors.empty() ||
      !std::ranges::all_of(factors, [](double x) { return x >= 1 / kMostLoadFactor && x <= kMostLoadFactor; })) {
    return failure(ErrorKind::usage, "--predict must be numbers from {} to {}, such as 0.5,2, not \"{}\"",
                   1 / kMostLoadFactor, kMostLoadFactor, settings.text(kPredict));
  }
  for (const Setting* unused : {&kMaxQualityLoss, &kTimeBudget}) {
    if (settings.typed(*unused)) return failure(ErrorKind::usage, "--{} has no use with --predict", unused->name);
  }
  return factors;
}

Status check_output(const std::string& path) {
  std::error_code absent;
  if (fs::path(path).stem().empty() || (fs::exists(path, absent) && !fs::is_regular_file(path, absent))) {
    return failure(ErrorKind::usage, "-o needs the name of a regular file, not \"{}\"", path);
  }
  return {};
}

// Identifies the journal that a tuning can resume. It leaves out the settings that change no run and no answer.
std::string identity_of(const Start& start, const Settings& settings, const measure::Workload& workload,
                        const measure::Target& target) {
  Settings::Given values = settings.values();
  for (const Setting* setting : {&kTimeBudget, &kMaxQualityLoss, &kConfirmRequests, &loadtest::kHourlyPrice,
                                 &kTunedConfig, &kStartConfig, &app::kJson}) {
    values.erase(std::string(setting->name));
  }
  return base::to_text(
      {MISER_VERSION, start.config.key(), start.other_models, workload.hash(), target.extra_body, values});
}

void describe_run(run::Run& run, const Settings& settings, const measure::Target& target,
                  const measure::Workload& workload, const measure::Load& load) {
  run.miser_version = MISER_VERSION;
  run.settings = loadtest::settings_to_store(settings, target, workload, run);
  const auto store = [&](const Setting& setting, auto value) {
    run.settings[std::string(setting.name)] = {fmt::format("{}", value)};
  };
  store(loadtest::kRequests, load.requests.value_or(0));
  if (load.kind == measure::Load::Kind::closed) store(loadtest::kConcurrency, load.concurrency);
  if (load.kind == measure::Load::Kind::open) store(loadtest::kRate, load.rate);
  if (load.kind == measure::Load::Kind::replay) store(loadtest::kTimeScale, load.time_scale);
  if (load.ramp_to) store(loadtest::kRampTo, *load.ramp_to);
}

// The journal holds replies, so it is encrypted with the workload's file. Whoever has that could ask the model anyway.
Result<std::unique_ptr<Journal>> open_journal(const std::string& output, const std::string& identity,
                                              const measure::Workload& workload) {
  const std::string stem = std::filesystem::path(output).replace_extension().string() + "-tuning";
  if (!workload.size()) return Journal::open(stem, identity, identity);
  MISER_ASSIGN(const base::MappedFile file, base::MappedFile::open(workload.options().source));
  return Journal::open(stem, identity, {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()});
}

Result<app::Output> conclude(const Tuning& tuning, std::optional<double> price, const Start& start,
                             const Settings& settings, Journal& journal) {
  const std::string& path = settings.text(kTunedConfig);
  Json json = to_json(tuning, price);
  json.update({{"config", path}, {"folder", journal.folder()}, {"report", journal.path_of("report.html")}});
  MISER_TRY(base::write_file(journal.path_of("report.html"), report_page(tuning, price),
                             settings.toggle(app::kKeepText) ? base::Readers::owner : base::Readers::as_before));
  MISER_TRY(base::write_file(journal.path_of("tuning.json"), base::to_text(json) + "\n"));
  MISER_TRY(write_config(path, settings.text_or_empty(kStartConfig), tuning, start, journal));
  if (tuning.stop != Tuning::Stop::time_budget) MISER_TRY(journal.finish());

  report::Overview overview = overview_of(tuning, price);
  overview.sections.push_back({.title = "Files",
                               .table = {"ll",
                                         {},
                                         {{{"serve it"}, {fmt::format("miser {} --config {}", start.command, path)}},
                                          {{"report"}, {journal.path_of("report.html")}}}}});
  app::Output output = {std::move(json), report::overview_text(overview)};
  const std::optional<bool> met = is_met(tuning);
  if (!met) output.status = invalid("{} --confirm-requests sets their number.", headline_of(tuning));
  if (met == false) output.status = failure(ErrorKind::missed, "{}", headline_of(tuning));
  return output;
}

Result<app::Output> predict_loads(Lab& lab, const Start& start, const Goal& goal, const std::vector<double>& factors,
                                  Journal& journal) {
  MISER_ASSIGN(const Trial basis, lab.measure(start.config, {0, goal.requests}, "untuned"));
  MISER_ASSIGN(const Prediction prediction, predict(lab, basis, goal.slo, factors, goal.confirm_requests));
  base::log("wrote {}", journal.path_of(basis.name));
  return app::Output{to_json(prediction), report::overview_text(overview_of(prediction)), journal.finish()};
}

Result<bool> is_for_gateway(const std::vector<std::string>& operands, const std::string& path) {
  const auto urls = std::ranges::count_if(operands, upstream::is_upstream);
  if (urls > 0 && urls < std::ssize(operands)) return failure(ErrorKind::usage, "tune takes models or URLs, not both");
  if (!operands.empty() || path.empty()) return urls > 0;
  const Result<std::vector<base::ConfigEntry>> entries = base::read_config_file(path);
  return entries.ok() && std::ranges::any_of(*entries, [](const auto& entry) {
           return entry.key == "upstream" && !entry.values.empty();
         });
}

Result<Start> start_from(const std::vector<std::string>& operands, const Settings& settings, const ServerKeys& keys) {
  const std::string path = settings.text_or_empty(kStartConfig);
  if (settings.has(kStartConfig) && path.empty()) return failure(ErrorKind::usage, "--config needs a file's name");
  MISER_ASSIGN(const bool is_remote, is_for_gateway(operands, path));
  for (const Setting* setting : remote_tuning_settings()) {
    if (!is_remote && settings.has(*setting))
      return failure(ErrorKind::usage, "--{} applies only to a URL", setting->name);
  }
  MISER_ASSIGN(Start start, is_remote ? remote_start(operands, settings, path, keys.edge)
                                      : local_start(operands, settings, path, keys.serve));
  for (const Setting* setting : {&kPredict, &loadtest::kHourlyPrice}) {
    if (start.factory.server_options || !settings.has(*setting)) continue;
    return failure(ErrorKind::usage, "--{} needs the simulator, which knows only miser's own engine", setting->name);
  }
  if (!is_remote && settings.has(kApplication) && app::is_onnx(start.config.model))
    return failure(ErrorKind::usage, "--application needs a language model or a URL, not an ONNX model");
  if ((!is_remote || operands.empty()) && !settings.has(kApplication) &&
      settings.text_or_empty(loadtest::kApi) == "ollama")
    return failure(ErrorKind::usage, "--api ollama needs a URL or --application, since miser does not serve that API");
  if (app::is_onnx(start.config.model) && !is_remote && settings.has(kMaxQualityLoss)) {
    return failure(ErrorKind::usage,
                   "--max-quality-loss has no use with an ONNX model, none of whose levers changes a result");
  }
  return start;
}

// What Isolate would tell the upstream's owner about the run that missed, less what the gateway can do itself, and what
// is up to an application.
std::vector<isolate::Action> advice_for(const run::Endpoint& upstream, const Tuning& tuning) {
  if (tuning.stop == Tuning::Stop::held_stream) return {};
  run::Run run = *(tuning.stop == Tuning::Stop::met ? tuning.trials.front() : tuning.result).run;
  run.endpoint.server = upstream.server;
  run.endpoint.upstream = upstream.upstream;
  run.endpoint.slots = upstream.slots;
  std::vector<isolate::Action> actions = isolate::diagnose(run, tuning.goal.slo.tentatively()).actions;
  std::erase_if(actions, [&](const isolate::Action& action) {
    const isolate::Lever& lever = isolate::advised_lever(action.lever);
    const bool is_servers = lever.flags != isolate::ServerFlags() || lever.tradeoff == isolate::Tradeoff::resources;
    return lever.at_gateway || (!tuning.base_url.empty() && !is_servers);
  });
  return actions;
}

}  // namespace

Result<app::Output> run_session(const std::vector<std::string>& operands, const Settings& settings,
                                const ServerKeys& keys) {
  MISER_TRY(check_application_flags(settings));
  const bool has_application = settings.has(kApplication);
  const Settings measuring = as_measurement(settings);
  MISER_ASSIGN(measure::Target target,
               loadtest::target_from(has_application ? settings.text(kApplication) : "http://127.0.0.1", measuring));
  MISER_ASSIGN(const measure::Workload workload, loadtest::load_workload(measuring, true));
  MISER_ASSIGN(const measure::Plan plan, loadtest::plan_from(measuring, target, workload, loadtest::Probes::no));
  MISER_ASSIGN(const Goal goal, goal_from(settings, plan, workload));
  MISER_ASSIGN(const std::vector<double> factors, load_factors(settings));
  const std::string& output = settings.text(kTunedConfig);
  MISER_TRY(check_output(output));
  MISER_ASSIGN(Start start, start_from(operands, settings, keys));
  std::unique_ptr<ModelPort> port;
  if (has_application) {
    const int number = settle_port(settings, start);
    if (number == 0) return failure(ErrorKind::usage, "the config's port is 0; name the application's with --port");
    MISER_ASSIGN(port, ModelPort::open(number));
  }
  if (factors.empty()) MISER_TRY(carry_over(output, settings.text_or_empty(kStartConfig), settings, start));
  target.keep_text = settings.toggle(app::kKeepText);
  if (start.factory.space.has("max-batch")) {
    target.api = measure::Api::tensors;
    target.shapes = start.config.list(app::kShape.name);
  } else if (!has_application && has_no_text(target.api)) {
    return failure(ErrorKind::usage,
                   "--api must be chat, completions, messages or responses for tuning, or ollama with a URL");
  }
  MISER_ASSIGN(const auto journal, open_journal(output, identity_of(start, settings, workload, target), workload));
  if (journal->resumed()) base::log("going on with the runs in {}", journal->folder());
  if (plan.load.kind == measure::Load::Kind::closed && !settings.has(loadtest::kConcurrency)) {
    base::log("tuning for one client; --rate or --concurrency adds load");
  }
  if (factors.empty() && goal.confirm_requests < goal.verdict_requests) {
    base::log("--confirm-requests {} can only show a miss; meeting the target takes {}", goal.confirm_requests,
              goal.verdict_requests);
  }

  base::make_room_for_connections();
  std::optional<loadtest::RunProgress> progress(std::in_place);
  ServerFactory factory = start.factory;
  factory.describe = [&](run::Run& run, const measure::Workload& part, const measure::Load& load) {
    describe_run(run, measuring, target, part, load);
  };
  Lab lab({.factory = factory,
           .workload = workload,
           .target = target,
           .plan = plan,
           .watcher = progress->watcher(),
           .journal = *journal,
           .application = port ? std::optional(Application{target, *port}) : std::nullopt});
  if (port) progress->note(fmt::format("the application's model calls are served at {}", port->base_url()));
  progress->note(
      fmt::format("measuring the untuned {} on {} requests", port ? "application" : "server", goal.requests));
  MISER_ASSIGN(Traits traits, lab.survey(start.config, start.other_models, {0, goal.requests}));
  traits.small_upstreams = start.small_upstreams;
  if (!factors.empty()) return predict_loads(lab, start, goal, factors, *journal);

  int passes = 0;
  const Observer observer = {
      .note = [&](const std::string& sentence) { progress->note(sentence); },
      .begun =
          [&](const Pass& pass) { progress->note(fmt::format("pass {}: {}", ++passes, pass_begun(pass, goal.slo))); },
      .ended =
          [&](const Pass& pass) { progress->note(fmt::format("pass {}: {}", passes, pass_ended(pass, goal.slo))); }};
  MISER_ASSIGN(Tuning tuning, tune(lab, factory.space, traits, start.config, goal, observer));
  if (port) tuning.base_url = port->base_url();
  if (start.upstream) tuning.upstream_advice = advice_for(*start.upstream, tuning);
  progress.reset();
  return conclude(tuning, plan.prices.hourly, start, settings, *journal);
}

SettingList tuning_settings() {
  using namespace app;
  using namespace loadtest;
  SettingList server = tunable_settings();
  std::erase(server, &kSlo);
  return base::concat(
      {{&kSlo, &kMaxQualityLoss, &kTimeBudget, &kStartConfig, &kTunedConfig, &kHourlyPrice, &kPredict, &kKeepText},
       {&kJson, &kRate, &kConcurrency, &kTimeScale, &kTuningRequests, &kConfirmRequests, &kArrival, &kBurstiness},
       {&kRampTo, &kThinkTime, &kCancel, &kCancelAfter, &kApi, &kExtraBody, &kTimeout},
       remote_tuning_settings(),
       {&kApplication},
       application_settings(),
       workload_settings(),
       server});
}

}  // namespace miser::tune
