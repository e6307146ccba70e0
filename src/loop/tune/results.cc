#include "loop/tune/results.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "core/base/words.h"
#include "core/run/statistics.h"
#include "core/run/summary_json.h"
#include "core/run/timing.h"
#include "core/run/units.h"
#include "loop/report/cell.h"
#include "loop/report/page.h"
#include "loop/tune/application/model_times.h"

namespace miser::tune {
namespace {

using report::Cell;
using report::counted;
using report::Section;
using report::Tone;
using run::format_number;
using run::format_share;

bool is_for_goodput(const Pass& pass) { return pass.proposal.cause == isolate::Cause::none; }

std::string figure_name(const Pass& pass) { return is_for_goodput(pass) ? "goodput" : pass.diagnosis.limit; }

std::string figure_text(const Pass& pass, const SloScore& score) {
  if (is_for_goodput(pass)) return format_number(score.goodput) + "/s";
  const std::optional<double> figure = score.figure(pass.diagnosis.limit);
  return pass.diagnosis.limit == "errors" ? format_share(figure) : run::format_ms(figure);
}

std::string figure_text(const Pass& pass, const std::optional<Trial>& trial, const run::Slo& slo) {
  return trial ? figure_text(pass, score_of(*trial->run, slo)) : "-";
}

std::string cause_text(const Pass& pass) {
  if (is_for_goodput(pass)) return "overload";
  const auto share = std::ranges::find(pass.diagnosis.shares, pass.proposal.cause, &isolate::Share::cause);
  const std::string_view cause = name(pass.proposal.cause);
  return share == pass.diagnosis.shares.end() ? std::string(cause)
                                              : fmt::format("{} {}", cause, format_share(share->share));
}

std::string quality_text(const Quality& quality) {
  if (quality.kind == Quality::Kind::agreement) {
    return fmt::format("{:.1f}% of {} agree with the untuned replies", 100 * quality.after,
                       counted(quality.count, "token"));
  }
  if (quality.kind == Quality::Kind::wording) {
    return fmt::format("{:.1f}% of the untuned replies' {} come before the first difference", 100 * quality.after,
                       counted(quality.count, "word"));
  }
  std::string text = fmt::format("accuracy goes from {:.1f}% to {:.1f}% on {}", 100 * quality.before,
                                 100 * quality.after, counted(quality.count, "question"));
  if (!quality.interval) return text;
  return fmt::format("{} (95% interval of the change: {:+.0f} to {:+.0f} points)", text, 100 * quality.interval->low,
                     100 * quality.interval->high);
}

// Empty unless the machine's speed changed enough to matter.
std::string drift_text(const Pass& pass, const run::Slo& slo) {
  constexpr double kNotable = 0.05;
  const double before = score_of(*pass.before.run, slo).figure(pass.diagnosis.limit).value_or(0);
  if (std::abs(pass.unchanged_ms.value_or(before) - before) <= kNotable * before) return "";
  return fmt::format(" The same steps ran {} this time: unchanged, it would have been about {}.",
                     pass.unchanged_ms > before ? "slower" : "faster", run::format_ms(pass.unchanged_ms));
}

Cell quality_cell(const Pass& pass) {
  if (!pass.quality) return {pass.proposal.change.lossy ? "-" : "same"};
  const Quality& quality = *pass.quality;
  if (quality.kind != Quality::Kind::accuracy) return {fmt::format("{:.1f}% agree", 100 * quality.after)};
  return {fmt::format("{:.0f}% → {:.0f}%", 100 * quality.before, 100 * quality.after)};
}

Cell decision_cell(const Pass& pass) {
  constexpr std::array kDecisions = {"kept",     "undone: no gain", "undone: quality",
                                     "rejected", "undone later",    "undone: never acted"};
  return {kDecisions[static_cast<size_t>(pass.decision)], "",
          pass.decision == Pass::Decision::kept ? Tone::good : Tone::caution};
}

std::string short_text(const Change& change) {
  return change.values.contains("warm") ? "warm: warm.jsonl" : change.text();
}

// The comments that tell why a config has the change of this pass.
std::vector<std::string> reasons_for(const Pass& pass, const run::Slo& slo) {
  std::vector<std::string> reasons = {
      pass.proposal.change.effect,
      fmt::format("Cause: {}. {} went from {} to {}.{}", cause_text(pass), figure_name(pass),
                  figure_text(pass, pass.before, slo), figure_text(pass, pass.after, slo), drift_text(pass, slo))};
  if (pass.quality) reasons.push_back(fmt::format("With it, {}.", quality_text(*pass.quality)));
  return reasons;
}

Section passes_section(const Tuning& tuning) {
  const run::Slo& slo = tuning.goal.slo;
  Section section{
      "passes", "Passes", {"rlllrrll", {"#", "cause", "change", "figure", "before", "after", "quality", "result"}}};
  for (const Pass& pass : tuning.passes) {
    const std::string number = std::to_string(section.table.rows.size() + 1);
    section.table.rows.push_back({{number},
                                  {cause_text(pass)},
                                  {short_text(pass.proposal.change)},
                                  {figure_name(pass)},
                                  {figure_text(pass, pass.before, slo)},
                                  {figure_text(pass, pass.after, slo)},
                                  quality_cell(pass),
                                  decision_cell(pass)});
    std::string sentence = fmt::format("{}: {}", number, pass.proposal.change.effect);
    if (pass.proposal.predicted)
      sentence += fmt::format(" Predicted: {}.", figure_text(pass, *pass.proposal.predicted));
    sentence += drift_text(pass, slo);
    if (pass.quality) sentence += fmt::format(" With it, {}.", quality_text(*pass.quality));
    if (pass.decision == Pass::Decision::never_acted)
      sentence += " That did not happen once in its run, so any difference is chance.";
    if (!pass.rejection.empty()) sentence += fmt::format(" The server said: {}.", pass.rejection);
    section.sentences.push_back(std::move(sentence));
  }
  return section;
}

std::string verdict_text(const Trial& trial, const run::Slo& slo) {
  const SloScore score = score_of(*trial.run, slo);
  if (score.refused == 0 || score.verdict.met == false) return score.verdict.sentence();
  return fmt::format("Target missed: the server refused {}.", counted(score.refused, "request"));
}

std::string novelty_text(const Confirmation& confirmation) {
  if (confirmation.unseen()) return " that tuning had not seen";
  if (confirmation.wrapped) return " that repeat earlier ones, as the workload has too few";
  if (confirmation.repeated == confirmation.trial.slice.requests) return " whose prompts tuning had all seen before";
  return fmt::format(", {} of them with a prompt that tuning had seen", confirmation.repeated);
}

// Whether the result is a miss that stands although its confirmation was within the target.
bool runs_disagree(const Tuning& tuning) {
  if (tuning.confirmations.empty()) return false;
  const std::optional<Trial>& missed = tuning.confirmations.back().missed;
  return missed && missed->name == tuning.result.name;
}

isolate::Diagnosis final_diagnosis(const Tuning& tuning) {
  return isolate::diagnose(*tuning.result.run, tuning.goal.slo.tentatively());
}

// Those about the run that decides the result.
std::vector<std::string> doubts_of(const Tuning& tuning) {
  std::vector<std::string> doubts = final_diagnosis(tuning).doubts;
  // The result does not have the command that Isolate would run next.
  std::erase_if(doubts, [](const std::string& doubt) { return doubt.ends_with(" to the command."); });
  if (tuning.confirmations.empty() || !tuning.confirmations.back().missed) return doubts;
  const Confirmation& last = tuning.confirmations.back();
  if (runs_disagree(tuning)) {
    doubts.push_back(fmt::format(
        "The same config was within the target in {}, so the miss depends on the requests or on the moment. Tune again "
        "with more --requests, on an idle machine.",
        last.trial.name));
  } else if (last.trial.name == tuning.result.name) {
    doubts.push_back(fmt::format("The same config missed the target in {}, though by no more than chance explains.",
                                 last.missed->name));
  }
  return doubts;
}

Section doubts_section(const Tuning& tuning) {
  Section section{"tuning-doubts", "Doubts about " + tuning.result.name};
  section.sentences = doubts_of(tuning);
  return section;
}

Section confirmation_section(const Tuning& tuning) {
  Section section{"confirmation", "Confirmation"};
  for (const Confirmation& confirmation : tuning.confirmations) {
    const Trial& trial = confirmation.trial;
    const std::optional<Quality>& quality = confirmation.quality;
    section.sentences.push_back(fmt::format("On {}{} ({}). {}", counted(trial.slice.requests, "request"),
                                            novelty_text(confirmation), trial.name,
                                            verdict_text(trial, tuning.goal.slo)));
    if (!quality) continue;
    section.sentences.push_back(fmt::format("On those, {}: {} the budget of {:g} points.", quality_text(*quality),
                                            confirmation.within_budget ? "within" : "over",
                                            100 * tuning.goal.max_quality_loss.value_or(0)));
    if (!quality->low_accuracy) continue;
    section.sentences.push_back(fmt::format("The untuned accuracy is only {}, so agreement stands in for it.",
                                            format_share(quality->low_accuracy)));
  }
  return section;
}

Section capacity_section(const Tuning& tuning, std::optional<double> hourly_price) {
  Section section{"capacity", "Capacity plan", {"ll"}};
  if (tuning.stop == Tuning::Stop::met || tuning.stop == Tuning::Stop::held_stream) return section;
  if (!tuning.simulated) {
    section.sentences.emplace_back("`miser measure --sweep` finds the rate at which this config meets the target.");
    return section;
  }
  if (!tuning.capacity) {
    section.sentences.emplace_back(
        "No rate meets the target, because requests fail even when they come one at a time.");
    return section;
  }
  const Capacity& plan = *tuning.capacity;
  const auto add = [&](std::string name, Cell value) {
    section.table.rows.push_back({{std::move(name)}, std::move(value)});
  };
  add("for the target", {plan.slo.text(), plan.alone ? "relaxed" : ""});
  add("one machine holds", {fmt::format("{} requests/s{}", format_number(plan.rate),
                                        plan.clients ? " from " + counted(*plan.clients, "client") : ""),
                            plan.confirmed ? "measured in " + plan.confirmed->name : "simulated only"});
  add("replicas needed", {std::to_string(plan.replicas)});
  if (plan.alone) {
    section.sentences.push_back(
        "No number of replicas meets the target itself. Simulated with one request at a time: " +
        plan.alone->sentence());
  }
  if (!hourly_price) {
    section.sentences.emplace_back("--hourly-price adds the cost of a million tokens.");
    return section;
  }
  add("cost an hour",
      {format_number(plan.replicas * *hourly_price), fmt::format("at {} a machine", format_number(hourly_price))});
  add("cost of a million tokens",
      {format_number(plan.per_million(plan.prompt_tokens + plan.output_tokens, *hourly_price)),
       "prompt and output, at that rate"});
  add("cost of a million output tokens", {format_number(plan.per_million(plan.output_tokens, *hourly_price))});
  return section;
}

// Isolate's cause, unless what tuning saw of the model calls says otherwise.
std::string remaining_cause(const Tuning& tuning) {
  const isolate::Diagnosis diagnosis = final_diagnosis(tuning);
  const Trial& result = tuning.result;
  if (tuning.base_url.empty() || own_time_explains(result, diagnosis, tuning.goal.slo)) return diagnosis.headline;
  if (holding_explains(result, diagnosis))
    return "The application's user waits for tokens that the model has already sent. Pass the stream on, and tune "
           "again.";
  if (diagnosis.cause != isolate::Cause::application) return diagnosis.headline;
  return fmt::format(
      "No one cause explains the miss: the application's own {} are too little.{}",
      run::format_ms(deciding_own_time(result, diagnosis, tuning.goal.slo)),
      result.activity.guessed
          ? " The slowest requests seem to spend longer in it, but their model calls were matched by time, which is a "
            "guess. If the application passes `traceparent` on, the match is exact."
          : "");
}

Section advice_section(const Tuning& tuning) {
  Section section{"advice", "What is left"};
  if (tuning.stop == Tuning::Stop::met) return section;
  section.sentences.push_back(remaining_cause(tuning));
  for (const Levers::PassedOver& each : tuning.passed_over) {
    section.sentences.push_back(fmt::format("{} was passed over. {}", each.lever, each.reason));
  }
  if (tuning.stop == Tuning::Stop::time_budget)
    section.sentences.emplace_back("A longer --time-budget allows more passes.");
  if (const std::optional<Proposal>& hint = tuning.hint) {
    const bool enough = hint->predicted && hint->predicted->met();
    section.sentences.push_back(fmt::format("With --max-quality-loss, the next change would be {}{}.",
                                            hint->change.text(),
                                            enough ? ", which is predicted to meet the target" : ""));
  }
  return section;
}

// Empty unless the application holds the model's tokens for a good part of its user's wait.
std::string holding_text(const Tuning& tuning) {
  constexpr double kNotableMs = 50;
  constexpr double kNotableShare = 0.25;
  const run::Run& measured = *tuning.result.run;
  const double held = tuning.result.activity.held_ms;
  const double first =
      run::median(run::sample_of(run::Metric::ttft, run::records_of(measured, measured.main_phase)).values())
          .value_or(0);
  const bool is_notable = held >= std::max(kNotableMs, kNotableShare * first);
  if (!is_notable && tuning.stop != Tuning::Stop::held_stream) return "";
  return fmt::format(
      "It holds the model's reply back: its user's first chunk takes {} at the median, and for {} of that the model is "
      "already answering. Ask the model for a stream, and pass each piece on as it comes. If replies must be whole, "
      "set the target on `total`.",
      run::format_ms(first), run::format_ms(held));
}

Section application_section(const Tuning& tuning) {
  Section section{"application", "The application"};
  if (tuning.base_url.empty()) return section;
  section.sentences.push_back(
      fmt::format("Its own stages take {} before the first chunk, at the median. Keep its model's base URL at {}.",
                  run::format_ms(own_time(*tuning.result.run, 50)), tuning.base_url));
  if (const std::string holding = holding_text(tuning); !holding.empty()) section.sentences.push_back(holding);
  if (tuning.stop != Tuning::Stop::application) return section;
  if (!tuning.result.activity.guessed) {
    const isolate::Diagnosis diagnosis = final_diagnosis(tuning);
    section.sentences.push_back(
        fmt::format("At the percentile of {}, they take {}.", diagnosis.limit,
                    run::format_ms(deciding_own_time(tuning.result, diagnosis, tuning.goal.slo))));
  }
  section.sentences.emplace_back(
      "No setting behind the application shortens that time. Its traces show which stage takes it: send them to "
      "`miser watch`, or give their file to `miser isolate`.");
  return section;
}

Section upstream_section(const Tuning& tuning) {
  Section section{"upstream", "For whoever runs the upstream"};
  for (const isolate::Action& action : tuning.upstream_advice.value_or(std::vector<isolate::Action>())) {
    section.sentences.push_back(action.advice + (action.setting.empty() ? "" : " Try: " + action.setting));
  }
  return section;
}

Prediction::Point point_of(double factor, const run::Run& run, const run::Slo& slo) {
  return {factor, run.phases[static_cast<size_t>(run.main_phase)], score_of(run, slo)};
}

Json score_json(const SloScore& score) {
  Json figures = Json::object();
  for (const run::LimitVerdict& each : score.verdict.limits) {
    figures[each.limit.name()] = run::or_null(score.figure(each.limit.name()));
  }
  return {{"met", run::or_null(score.judged())},
          {"figures", std::move(figures)},
          {"goodput_rps", score.goodput},
          {"error_rate", run::or_null(score.verdict.error_rate)},
          {"refused", score.refused}};
}

Json point_json(const Prediction::Point& point) {
  Json json = {{"factor", point.factor},
               {"rate", run::or_null(point.load.rate)},
               {"concurrency", run::or_null(point.load.concurrency)}};
  json.update(score_json(point.score));
  return json;
}

report::Row point_row(const Prediction::Point& point, std::string source) {
  report::Row row = {{report::load_text(point.load.rate, point.load.concurrency)}, {std::move(source)}};
  for (const run::LimitVerdict& each : point.score.verdict.limits) {
    row.push_back({run::format_ms(point.score.figure(each.limit.name()))});
  }
  row.push_back({run::format_number(point.score.goodput) + "/s"});
  row.push_back(report::met_cell(point.score.judged()));
  return row;
}

std::string config_key(std::string_view name) { return base::Setting{.name = name}.key(); }

bool is_list_setting(std::string_view name) { return name == "warm" || name == "upstream" || name == "route"; }

Json quality_json(const std::optional<Quality>& quality) {
  if (!quality) return {};
  return {{"kind", std::array{"accuracy", "agreement", "wording"}.at(static_cast<size_t>(quality->kind))},
          {"before", quality->before},
          {"after", quality->after},
          {"loss", quality->loss()},
          {"count", quality->count},
          {"change_interval", quality->interval ? Json{quality->interval->low, quality->interval->high} : Json()}};
}

Json trial_json(const std::optional<Trial>& trial, const run::Slo& slo) {
  if (!trial) return {};
  Json json = score_json(score_of(*trial->run, slo));
  json["run"] = trial->name;
  json["requests"] = trial->slice.requests;
  return json;
}

// An upstream's URL may have a password or a key in its query.
std::vector<std::string> without_credentials(std::vector<std::string> upstreams) {
  for (std::string& entry : upstreams) {
    const size_t host = entry.find("://") + 3;
    if (const size_t query = entry.find('?'); query < entry.find(' ')) entry.erase(query, entry.find(' ') - query);
    if (const size_t at = entry.find('@', host); at < entry.find_first_of("/ ", host)) entry.erase(host, at + 1 - host);
  }
  return upstreams;
}

Json settings_json(const Change& change) {
  Json settings = Json::object();
  if (!change.model.empty()) settings["models"] = {change.model};
  for (const auto& [name, values] : change.values) {
    settings[config_key(name)] = name == "upstream"      ? Json(without_credentials(values))
                                 : is_list_setting(name) ? Json(values)
                                 : values.empty()        ? Json()
                                                         : Json(values.front());
  }
  return settings;
}

Json pass_json(const Pass& pass, const run::Slo& slo) {
  constexpr std::array kDecisionNames = {"kept", "no_gain", "over_budget", "rejected", "withdrawn", "never_acted"};
  const auto& [change, cause, predicted] = pass.proposal;
  return {{"cause", cause == isolate::Cause::none ? "overload" : name(cause)},
          {"limit", pass.diagnosis.limit},
          {"lever", change.lever},
          {"lossy", change.lossy},
          {"settings", settings_json(change)},
          {"before", trial_json(pass.before, slo)},
          {"predicted", predicted ? score_json(*predicted) : Json()},
          {"after", trial_json(pass.after, slo)},
          {"unchanged_ms", run::or_null(pass.unchanged_ms)},
          {"quality", quality_json(pass.quality)},
          {"result", kDecisionNames[static_cast<size_t>(pass.decision)]}};
}

Json capacity_json(const Capacity& plan, std::optional<double> price) {
  const auto cost = [&](double tokens) { return price ? Json(plan.per_million(tokens, *price)) : Json(); };
  return {{"slo", plan.slo.text()},
          {"relaxed", plan.alone.has_value()},
          {"rate", plan.rate},
          {"clients", run::or_null(plan.clients)},
          {"replicas", plan.replicas},
          {"run", plan.confirmed ? Json(plan.confirmed->name) : Json()},
          {"hourly_cost", price ? Json(plan.replicas * *price) : Json()},
          {"cost_per_million_tokens", cost(plan.prompt_tokens + plan.output_tokens)},
          {"cost_per_million_output_tokens", cost(plan.output_tokens)}};
}

void put_entry(std::vector<base::ConfigEntry>& entries, base::ConfigEntry entry) {
  std::erase_if(entries, [&](const base::ConfigEntry& old) { return old.key == entry.key; });
  if (!entry.values.empty()) entries.push_back(std::move(entry));
}

}  // namespace

std::string pass_begun(const Pass& pass, const run::Slo& slo) {
  const std::optional<SloScore>& predicted = pass.proposal.predicted;
  return fmt::format("{} is {}, cause {}; trying {}{}", figure_name(pass), figure_text(pass, pass.before, slo),
                     cause_text(pass), short_text(pass.proposal.change),
                     predicted ? ", predicted " + figure_text(pass, *predicted) : "");
}

std::string pass_ended(const Pass& pass, const run::Slo& slo) {
  if (!pass.after) return "rejected: " + pass.rejection;
  return fmt::format("{}; {} is {}{}", decision_cell(pass).text, figure_name(pass), figure_text(pass, pass.after, slo),
                     pass.quality ? ", and " + quality_text(*pass.quality) : "");
}

std::optional<bool> is_met(const Tuning& tuning) { return score_of(*tuning.result.run, tuning.goal.slo).judged(); }

std::string headline_of(const Tuning& tuning) {
  const auto changes = std::ranges::count(tuning.passes, Pass::Decision::kept, &Pass::decision);
  const std::string verdict = verdict_text(tuning.result, tuning.goal.slo);
  if (tuning.stop == Tuning::Stop::met) {
    return fmt::format(
        "{} {}", verdict,
        changes == 0 ? "Nothing had to change." : fmt::format("It took {}.", counted(changes, "change")));
  }
  if (runs_disagree(tuning)) {
    return fmt::format("{} That is in {}; the confirmation was within the target, so the runs disagree after {}.",
                       verdict, tuning.result.name, counted(changes, "change"));
  }
  return fmt::format("{} {} after {}.", verdict,
                     tuning.stop == Tuning::Stop::time_budget   ? "The time budget is spent"
                     : tuning.stop == Tuning::Stop::application ? "The application's own time is the cause"
                     : tuning.stop == Tuning::Stop::held_stream
                         ? "The application's holding back of the stream is the cause"
                     : tuning.upstream_advice ? "No lever of the gateway is left"
                                              : "No lever is left on one machine",
                     counted(changes, "change"));
}

report::Overview overview_of(const Tuning& tuning, std::optional<double> hourly_price) {
  const run::Run& untuned = *tuning.trials.front().run;
  const run::Phase& load = untuned.phases[static_cast<size_t>(untuned.main_phase)];
  return {{headline_of(tuning), "", report::met_cell(is_met(tuning)).tone},
          {fmt::format("{} at {}. Untuned: {}", tuning.base_url.empty() ? untuned.endpoint.model : untuned.endpoint.url,
                       report::load_text(load.rate, load.concurrency),
                       verdict_text(tuning.trials.front(), tuning.goal.slo)),
           fmt::format("{}{} in {}", counted(std::ssize(tuning.trials), "real run"),
                       tuning.simulated ? " and " + counted(tuning.simulations, "simulated candidate") : "",
                       run::format_ms(tuning.elapsed_ms))},
          {passes_section(tuning), confirmation_section(tuning), capacity_section(tuning, hourly_price),
           advice_section(tuning), application_section(tuning), upstream_section(tuning), doubts_section(tuning)}};
}

Result<Prediction> predict(Testbed& testbed, const Trial& basis, const run::Slo& slo,
                           const std::vector<double>& factors, int64_t requests) {
  Prediction prediction{.basis = basis, .measured = point_of(1, *basis.run, slo), .requests = requests};
  for (const double factor : factors) {
    MISER_ASSIGN(const run::Run run, testbed.simulate(basis.config, {0, requests, factor}, basis));
    prediction.points.push_back(point_of(factor, run, slo));
  }
  return prediction;
}

Json to_json(const Prediction& prediction) {
  Json json = {
      {"run", prediction.basis.name}, {"measured", point_json(prediction.measured)}, {"requests", prediction.requests}};
  for (const Prediction::Point& point : prediction.points) json["predictions"].push_back(point_json(point));
  return json;
}

report::Overview overview_of(const Prediction& prediction) {
  report::Table table{.header = {"load", "source"}};
  for (const run::LimitVerdict& each : prediction.measured.score.verdict.limits)
    table.header.push_back(each.limit.name());
  table.header.insert(table.header.end(), {"goodput", "target"});
  table.align.assign(table.header.size(), 'l');
  table.rows.push_back(point_row(prediction.measured, "measured"));
  for (const Prediction::Point& point : prediction.points) table.rows.push_back(point_row(point, "simulated"));
  return {{prediction.measured.score.verdict.sentence()},
          {fmt::format("Each simulated run has {}.", report::counted(prediction.requests, "request"))},
          {{"prediction", "Under other loads", std::move(table)}}};
}

Json to_json(const Tuning& tuning, std::optional<double> hourly_price) {
  constexpr std::array kStops = {"met", "time_budget", "no_lever", "application", "held_stream"};
  const run::Slo& slo = tuning.goal.slo;
  Json json = {{"headline", headline_of(tuning)},
               {"met", run::or_null(is_met(tuning))},
               {"stopped", kStops[static_cast<size_t>(tuning.stop)]},
               {"slo", slo.text()},
               {"changes", Json::object()},
               {"untuned", trial_json(tuning.trials.front(), slo)},
               {"tuned", trial_json(tuning.result, slo)},
               {"passes", Json::array()},
               {"confirmations", Json::array()},
               {"capacity", tuning.capacity ? capacity_json(*tuning.capacity, hourly_price) : Json()},
               {"next_lossy_change", tuning.hint ? settings_json(tuning.hint->change) : Json()},
               {"passed_over", Json::array()},
               {"doubts", doubts_of(tuning)},
               {"simulations", tuning.simulations},
               {"elapsed_ms", tuning.elapsed_ms}};
  for (const Pass& pass : tuning.passes) {
    json["passes"].push_back(pass_json(pass, slo));
    if (pass.decision == Pass::Decision::kept) json["changes"].update(settings_json(pass.proposal.change));
  }
  for (const Confirmation& confirmation : tuning.confirmations) {
    Json& entry = json["confirmations"].emplace_back(trial_json(confirmation.trial, slo));
    entry["unseen"] = confirmation.unseen();
    entry["repeated"] = confirmation.repeated;
    entry["quality"] = quality_json(confirmation.quality);
  }
  for (const Levers::PassedOver& each : tuning.passed_over) {
    json["passed_over"].push_back({{"lever", each.lever}, {"reason", each.reason}});
  }
  if (!tuning.base_url.empty()) {
    json["application"] = {{"base_url", tuning.base_url},
                           {"own_ms", run::or_null(own_time(*tuning.result.run, 50))},
                           {"held_ms", tuning.result.activity.held_ms}};
  }
  if (tuning.upstream_advice) json["upstream_advice"] = Json::array();
  for (const isolate::Action& action : tuning.upstream_advice.value_or(std::vector<isolate::Action>())) {
    json["upstream_advice"].push_back(
        {{"lever", action.lever}, {"advice", action.advice}, {"setting", action.setting}});
  }
  for (const Trial& trial : tuning.trials) json["runs"].push_back(trial.name);
  return json;
}

std::string tuned_config(const Tuning& tuning, std::vector<base::ConfigEntry> given) {
  std::vector<std::string> heading = {"Written by `miser tune` for " + tuning.goal.slo.text(), headline_of(tuning)};
  for (const Pass& pass : tuning.passes) {
    if (pass.decision != Pass::Decision::kept) continue;
    const Change& change = pass.proposal.change;
    std::vector<std::string> reasons = reasons_for(pass, tuning.goal.slo);
    if (!change.model.empty())
      put_entry(given, {.key = "models", .values = {change.model}, .is_list = true, .comments = reasons});
    for (const auto& [name, values] : change.values) {
      const auto old = std::ranges::find(given, config_key(name), &base::ConfigEntry::key);
      if (values.empty()) {
        heading.push_back(fmt::format("{} is taken out. {}", config_key(name), change.effect));
        if (old != given.end()) heading.push_back(fmt::format("It was {}.", base::join(old->values, ", ")));
      }
      put_entry(given,
                {.key = config_key(name), .values = values, .is_list = is_list_setting(name), .comments = reasons});
    }
  }
  return base::config_text(heading, given);
}

std::string report_page(const Tuning& tuning, std::optional<double> hourly_price) {
  std::vector<report::NamedRun> runs;
  size_t after = 0;  // the best config that had the same requests as the untuned one
  for (const Trial& trial : tuning.trials) {
    const auto made_it = [&](const Pass& pass) {
      return pass.decision == Pass::Decision::kept && pass.after && pass.after->name == trial.name;
    };
    if (trial.slice == tuning.trials.front().slice && std::ranges::any_of(tuning.passes, made_it)) after = runs.size();
    runs.push_back({trial.name, *trial.run});
  }
  report::Report report = report::assess(runs, tuning.goal.slo, after);
  report.overview = overview_of(tuning, hourly_price);
  return report::page_html(report);
}

}  // namespace miser::tune
