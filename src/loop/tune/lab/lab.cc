#include "loop/tune/lab/lab.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "core/run/run_file.h"
#include "core/run/statistics.h"
#include "core/run/timing.h"
#include "loop/measure/client/service_client.h"
#include "loop/measure/measure.h"
#include "loop/measure/workload/dice.h"
#include "loop/tune/sim/simulator.h"
#include "serving/policy/digest.h"

// The forms in which a Journal keeps things. Only the version of miser that wrote them reads them.
namespace miser::schedule {

inline void to_json(Json& json, const TimedStep& step) {
  json = {step.shape.rows, step.shape.outputs, step.shape.attended, step.shape.context, step.time.count()};
}

inline void from_json(const Json& json, TimedStep& step) {
  step = {{.rows = json.at(0), .outputs = json.at(1), .attended = json.at(2), .context = json.at(3)},
          Seconds(json.at(4).get<double>())};
}

}  // namespace miser::schedule

namespace miser::tune {

inline void to_json(Json& json, const RecordedReply& recorded) {
  json = {recorded.conversation, recorded.turn, recorded.text, recorded.tokens, recorded.stopped, recorded.reasoning};
}

inline void from_json(const Json& json, RecordedReply& recorded) {
  recorded = {.conversation = json.at(0),
              .turn = json.at(1),
              .text = json.at(2),
              .tokens = json.at(3),
              .stopped = json.at(4),
              .reasoning = json.size() > 5 ? json.at(5).get<int>() : 0};
}

// Of an application's model calls.
inline void to_json(Json& json, const Traits& traits) {
  const Extents calls = traits.application.value_or(Extents());
  json = {traits.documents,    traits.delimiter,      traits.history,      traits.priorities,
          traits.repeats,      traits.openings,       traits.context,      calls.longest_prompt,
          calls.longest_reply, calls.median_first_ms, calls.slow_first_ms, traits.unstored_repeats};
}

inline void from_json(const Json& json, Traits& traits) {
  traits = {.documents = json.at(0),
            .delimiter = json.at(1),
            .history = json.at(2),
            .priorities = json.at(3),
            .repeats = json.at(4),
            .unstored_repeats = json.size() > 11 && json.at(11).get<bool>(),
            .openings = json.at(5),
            .context = json.at(6),
            .application = Extents{json.at(7), json.at(8), json.at(9), json.at(10)}};
}

namespace {

// Requests that are sent together. Their replies end one after another, so every decode batch size is timed.
struct ProfileBatch {
  int requests = 1;
  int prompt_tokens = 0;
  int first_reply = 0;  // in tokens
  int longer_by = 0;    // each later reply
};
constexpr std::array kProfileBatches = {
    ProfileBatch{.prompt_tokens = 16, .first_reply = 16}, ProfileBatch{.prompt_tokens = 900, .first_reply = 12},
    ProfileBatch{.requests = 12, .prompt_tokens = 24, .first_reply = 10, .longer_by = 2}};

Result<Steps> time_batches(const Deployment& deployment, const Experiment& experiment) {
  const int context = deployment.service->card().context_tokens;
  measure::Dice dice(0);
  deployment.executor->take_steps();
  for (const ProfileBatch& batch : kProfileBatches) {
    std::vector<api::Submission> requests;
    for (int i = 0; i < batch.requests; ++i) {
      Tokens prompt(std::min(batch.prompt_tokens, context / 2));
      for (api::TokenId& token : prompt)
        token = static_cast<api::TokenId>(dice.below(deployment.executor->limits().vocabulary));
      requests.push_back({.request = {.prompt = std::move(prompt),
                                      .max_tokens = batch.first_reply + i * batch.longer_by,
                                      .ignore_eos = true,
                                      .speculate = false}});
    }
    MISER_ASSIGN(const std::vector<WholeReply> replies, ask_all(*deployment.service, std::move(requests), experiment));
    for (const WholeReply& reply : replies) {
      if (reply.error) return *reply.error;
    }
  }
  return deployment.executor->take_steps();
}

// Loads the model, and times it on about 1,500 tokens unless the journal has the times.
Result<Profile> take_profile(const Config& config, const Experiment& experiment) {
  Config bare = experiment.factory.space.unrestricted(config);
  for (const char* name : {"output-cap", "model-policy"}) bare.values.at(name).clear();
  MISER_ASSIGN(const Deployment deployment, experiment.factory.deploy(bare));
  Profile profile{{*deployment.input_processor, deployment.service->card(), experiment.target},
                  deployment.executor->limits()};
  const std::string key = "profile " + config.speed_key();
  if (const std::optional<Json> stored = experiment.journal.get(key)) {
    stored->get_to(profile.steps);
    return profile;
  }
  MISER_ASSIGN(profile.steps, time_batches(deployment, experiment));
  MISER_TRY(experiment.journal.put(key, profile.steps));
  return profile;
}

Status fit_to_tokenizer(measure::Workload& workload, CallPreparer& preparer) {
  std::vector<int> counts;
  for (const measure::Call& call : workload.calibration_calls()) {
    MISER_ASSIGN(const PreparedCall* prepared, preparer.prompt(call));
    counts.push_back(static_cast<int>(prepared->input.jobs.front().prompt.size()));
  }
  return workload.calibrate(counts);
}

// miser streams a chunk for each token of reasoning.
int tokens_before_answer(const run::Record& record) {
  if (!record.first_answer) return record.tokens.output.value_or(0);
  return static_cast<int>(std::ranges::lower_bound(record.chunks, *record.first_answer, {}, &run::Chunk::at) -
                          record.chunks.begin());
}

std::string trial_key(const Config& config, const Slice& slice) {
  return fmt::format("trial {} {} {} {}", slice.skip, slice.requests, slice.pace, config.key());
}

// A digest of the prompt of each of the slice's requests, whatever its salt.
std::vector<policy::Digest> prompts_in(const measure::Workload& workload, const Slice& slice) {
  std::vector<policy::Digest> prompts;
  for (int64_t index = slice.skip; std::ssize(prompts) < slice.requests; ++index) {
    measure::Conversation conversation = workload.conversation({}, index);
    while (!conversation.done() && std::ssize(prompts) < slice.requests) {
      const measure::Call call = conversation.next().call;
      policy::Digester digest;
      digest.add(call.text).add(call.tools).add(call.body);
      for (const measure::Message& message : call.messages)
        digest.add(message.role).add(message.content).add(message.json);
      prompts.push_back(digest.finish());
    }
  }
  return prompts;
}

// Empty for a run that was journalled without it.
Activity activity_in(const Json& entry) {
  if (!entry.contains("activity")) return {};
  const Json& stored = entry.at("activity");
  return {.reused = stored.at(0).get<int64_t>(),
          .hedges = stored.at(1).get<int64_t>(),
          .guessed = stored.at(2).get<bool>(),
          .held_ms = stored.at(3).get<double>()};
}

double overhead_of(const run::Run& run) {
  std::vector<double> overheads;
  for (const run::Record& record : run.requests) {
    const run::Ms first = run::ttft(record);
    if (first && record.server.queue && record.server.prefill) {
      overheads.push_back(std::max(0.0, *first - *record.server.queue - *record.server.prefill));
    }
  }
  return run::median(std::move(overheads)).value_or(0);
}

}  // namespace

Result<Profile*> Lab::profile_of(const Config& config) {
  const std::string key = config.speed_key();
  if (!profiles_.contains(key)) {
    MISER_ASSIGN(Profile profile, take_profile(config, experiment_));
    profiles_.emplace(key, std::move(profile));
  }
  return &profiles_.at(key);
}

Result<Traits> Lab::survey_unsimulated(const Config& start, const Slice& slice) {
  if (experiment_.target.api == measure::Api::tensors) return Traits();
  MISER_ASSIGN(const Deployment deployment, experiment_.factory.deploy(start));
  std::vector<api::Submission> requests;
  for (const measure::Call& call : experiment_.workload.calibration_calls()) {
    MISER_ASSIGN(std::vector<api::Submission> parsed,
                 measure::requests_of(experiment_.target, call, deployment.service->card().remote));
    requests.push_back(std::move(parsed.front()));
  }
  MISER_ASSIGN(const std::vector<WholeReply> replies, ask_all(*deployment.service, std::move(requests), experiment_));
  std::vector<int> counts;
  for (const WholeReply& reply : replies) {
    if (reply.error) return reply.error->within("the workload's prompts cannot be fitted to the model");
    counts.push_back(reply.usage.prompt_tokens);
  }
  MISER_TRY(experiment_.workload.calibrate(counts));
  MISER_ASSIGN(Traits traits,
               traits_of(experiment_.workload, experiment_.target, slice.requests, start, deployment.service->card()));
  traits.context = deployment.service->card().context_tokens;
  return traits;
}

Result<Traits> Lab::survey_application(const Config& start, const Slice& slice) {
  {
    MISER_ASSIGN(const Deployment deployment, experiment_.factory.deploy(start));
    const Status checked = experiment_.application->check(deployment, experiment_.workload, experiment_.watcher);
    MISER_TRY(experiment_.go_on());
    MISER_TRY(checked);
  }
  MISER_TRY(measure(start, slice, "untuned"));
  const std::optional<Json> entry = experiment_.journal.get(trial_key(start, slice));
  if (!entry) return invalid("the untuned run is gone from {}", experiment_.journal.folder());
  return entry->at("traits").get<Traits>();
}

Result<Traits> Lab::survey_engine(const Config& start, const Slice& slice) {
  MISER_ASSIGN(Profile* const own, profile_of(start));
  if (const Status fitted = fit_to_tokenizer(experiment_.workload, own->preparer); !fitted.ok()) {
    return fitted.error().within("the workload's prompts cannot be fitted to the model");
  }
  MISER_ASSIGN(Traits traits,
               traits_of(experiment_.workload, experiment_.target, slice.requests, start, own->preparer.card()));
  traits.context = own->preparer.card().context_tokens;
  return traits;
}

Result<Traits> Lab::survey(const Config& start, const std::vector<std::string>& other_models, const Slice& slice) {
  MISER_ASSIGN(Traits traits, experiment_.application ? survey_application(start, slice)
                              : simulates()           ? survey_engine(start, slice)
                                                      : survey_unsimulated(start, slice));
  if (!experiment_.factory.server_options) return traits;
  if (!traits.openings.empty() && !experiment_.target.keep_text) {
    experiment_.watcher.note("many prompts begin alike; --keep-text lets tuning write that text to a file for `warm`");
  } else if (!traits.openings.empty()) {
    traits.warm_file = std::filesystem::absolute(experiment_.journal.path_of("warm.jsonl")).lexically_normal();
    MISER_TRY(base::write_file(traits.warm_file, traits.openings, base::Readers::owner));
  }
  for (const std::string& model : other_models) {
    MISER_ASSIGN(const Profile* const own, profile_of(start));
    MISER_ASSIGN(const Profile* const other, profile_of({model, start.values}));
    traits.models.push_back(
        {model, other->token_time() / own->token_time(), other->limits.vocabulary == own->limits.vocabulary});
  }
  std::ranges::sort(traits.models, std::greater(), &Traits::Model::time);
  return traits;
}

Result<Json> Lab::run_anew(const Config& config, const Slice& slice, std::string_view label) {
  const base::TimePoint start = base::Clock::now();
  MISER_ASSIGN(const Deployment deployment, experiment_.factory.deploy(config));
  MISER_TRY(experiment_.go_on());
  const auto take_steps = [executor = deployment.executor] {
    return executor == nullptr ? Steps() : executor->take_steps();
  };
  take_steps();

  std::vector<RecordedReply> recorded;
  measure::Watcher watcher = experiment_.watcher;
  if (!trials_.empty()) watcher.note = [](const std::string&) {};  // they are the same for every run
  watcher.reply = [&](const run::Record& record, const std::string& text) {
    if (!run::succeeded(record)) return;
    recorded.push_back({.conversation = slice.skip + record.conversation,
                        .turn = record.turn,
                        .text = text,
                        .tokens = record.tokens.output.value_or(0),
                        .stopped = record.finish_reason != "length",
                        .reasoning = tokens_before_answer(record)});
  };
  const api::ModelCard& card = deployment.service->card();
  measure::Workload workload = experiment_.workload.skipping(slice.skip);
  // An upstream or an application keeps its caches between runs, so the prompts get a new salt.
  if (card.remote || experiment_.application) workload = workload.salted_anew();
  const measure::Plan plan = experiment_.plan_for(slice);
  ModelCalls calls;
  Activity activity;
  const auto send_load = [&]() -> Result<run::Run> {
    if (experiment_.application) {
      MISER_ASSIGN(Application::Run loaded,
                   experiment_.application->load(deployment, salted_like(workload), plan, workload, watcher));
      calls = std::move(loaded.calls);
      activity = loaded.activity;
      return std::move(loaded.run);
    }
    measure::Target target = experiment_.target;
    target.url = deployment.url;
    target.model = card.name;
    return measure::measure(plan, target, workload, watcher);
  };
  Result<run::Run> run = send_load();
  MISER_TRY(experiment_.go_on());
  MISER_TRY(run);
  experiment_.factory.describe(*run, workload, plan.load);

  const std::string name = experiment_.journal.next_run_name(label);
  MISER_TRY(run::write_run(experiment_.journal.path_of(name), *run));
  const Trial trial{.name = name, .config = config, .slice = slice, .run = std::make_shared<run::Run>(*std::move(run))};
  if (calls.greedy) MISER_TRY(keep_scores(trial, card, experiment_));
  Json entry = {
      {"name", name}, {"ms", base::to_ms(base::Clock::now() - start)}, {"heard", recorded}, {"steps", take_steps()}};
  int64_t hedges = 0;
  for (const auto& model : deployment.models) hedges += model->load().hedges;
  entry["activity"] = {calls.reused + deployment.reused->load(), hedges, activity.guessed, activity.held_ms};
  if (!experiment_.application || !trials_.empty()) return entry;
  Traits traits = traits_of(std::move(calls.requests), config, card);
  traits.context = card.context_tokens;
  traits.application = extents_of(calls.records, traits.context);
  entry["traits"] = traits;
  return entry;
}

Result<Trial> Lab::measure(const Config& config, const Slice& slice, std::string_view label) {
  const std::string key = trial_key(config, slice);
  if (const auto found = trials_.find(key); found != trials_.end()) return found->second;
  const auto read = [this](const Json& entry) {
    return run::read_run(experiment_.journal.path_of(entry.at("name").get<std::string>()));
  };
  Json entry = experiment_.journal.get(key).value_or(Json());
  if (!entry.is_null() && read(entry).ok()) {
    recalled_ms_ += entry.at("ms").get<double>();
  } else {
    MISER_ASSIGN(entry, run_anew(config, slice, label));
    MISER_TRY(experiment_.journal.put(key, entry));
  }
  MISER_ASSIGN(run::Run run, read(entry));
  ReplyLibrary& replies = replies_[experiment_.factory.space.unrestricted(config).key()];
  for (const Json& recorded : entry.at("heard")) replies.add(recorded);
  return trials_[key] = {.name = entry.at("name"),
                         .config = config,
                         .slice = slice,
                         .run = std::make_shared<run::Run>(std::move(run)),
                         .steps = std::make_shared<Steps>(entry.at("steps").get<Steps>()),
                         .activity = activity_in(entry)};
}

int64_t Lab::seen_before(const Slice& slice) const {
  if (experiment_.target.api == measure::Api::tensors) return 0;
  std::set<policy::Digest> seen;
  std::set<int64_t> begins;
  for (const auto& [key, trial] : trials_) {
    if (trial.slice.skip >= slice.skip || !begins.insert(trial.slice.skip).second) continue;
    for (const policy::Digest& prompt : prompts_in(experiment_.workload, trial.slice)) seen.insert(prompt);
  }
  return std::ranges::count_if(prompts_in(experiment_.workload, slice),
                               [&](const policy::Digest& prompt) { return seen.contains(prompt); });
}

Result<schedule::StepCost> Lab::cost_of(const Config& config, const Trial& basis) {
  MISER_ASSIGN(const Profile* const profile, profile_of(config));
  Steps steps = profile->steps;
  if (config.speed_key() == basis.config.speed_key())
    steps.insert(steps.end(), basis.steps->begin(), basis.steps->end());
  return schedule::StepCost::fitted(steps, profile->limits.expert_share);
}

Result<run::Run> Lab::simulate(const Config& config, const Slice& slice, const Trial& basis) {
  MISER_ASSIGN(Profile* const profile, profile_of(config));
  MISER_ASSIGN(const ServerOptions server_options,
               experiment_.factory.server_options(config, profile->preparer.card().name));
  MISER_ASSIGN(const schedule::StepCost cost, cost_of(config, basis));
  MISER_ASSIGN(const schedule::StepCost basis_cost, cost_of(basis.config, basis));
  const StepTimeModel times(cost, *basis.steps, basis_cost);
  const SimulationInputs inputs{.preparer = profile->preparer,
                                .limits = profile->limits,
                                .times = times,
                                .replies = replies_[experiment_.factory.space.unrestricted(basis.config).key()],
                                .overhead_ms = overhead_of(*basis.run)};
  Result<run::Run> run = tune::simulate(server_options, inputs, experiment_.plan_for(slice),
                                        experiment_.workload.skipping(slice.skip), experiment_.watcher.stop);
  MISER_TRY(experiment_.go_on());
  return run;
}

Result<Quality> Lab::quality(const Config& untuned, const Config& config, const Slice& slice) {
  return compare_quality(untuned, config, slice, experiment_);
}

}  // namespace miser::tune
