#include "loop/tune/story.h"

#include <algorithm>
#include <cmath>

#include "core/run/units.h"
#include "loop/report/phrases.h"

namespace miser::tune {
namespace {

using report::Cell;
using report::Chapter;
using report::counted;
using report::Tone;
using run::format_number;
using run::format_share;

bool is_for_goodput(const Pass& pass) { return pass.proposal.cause == isolate::Cause::none; }

std::string figure_name(const Pass& pass) { return is_for_goodput(pass) ? "goodput" : pass.diagnosis.limit; }

std::string figure_text(const Pass& pass, const Standing& standing) {
  if (is_for_goodput(pass)) return format_number(standing.goodput) + "/s";
  const std::optional<double> figure = standing.figure(pass.diagnosis.limit);
  return pass.diagnosis.limit == "errors" ? format_share(figure) : run::format_ms(figure);
}

std::string figure_text(const Pass& pass, const std::optional<Trial>& trial, const run::Slo& slo) {
  return trial ? figure_text(pass, standing_of(*trial->run, slo)) : "-";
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
  const double before = standing_of(*pass.before.run, slo).figure(pass.diagnosis.limit).value_or(0);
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

Cell fate_cell(const Pass& pass) {
  constexpr std::array kFates = {"kept", "undone: no gain", "undone: quality", "rejected", "undone later"};
  return {kFates[static_cast<size_t>(pass.fate)], "", pass.fate == Pass::Fate::kept ? Tone::good : Tone::caution};
}

std::string short_text(const Change& change) {
  return change.values.contains("warm") ? "warm: warm.jsonl" : change.text();
}

Chapter passes_chapter(const Tuning& tuning) {
  const run::Slo& slo = tuning.goal.slo;
  Chapter chapter{
      "passes", "Passes", {"rlllrrll", {"#", "cause", "change", "figure", "before", "after", "quality", "result"}}};
  for (const Pass& pass : tuning.passes) {
    const std::string number = std::to_string(chapter.table.rows.size() + 1);
    chapter.table.rows.push_back({{number},
                                  {cause_text(pass)},
                                  {short_text(pass.proposal.change)},
                                  {figure_name(pass)},
                                  {figure_text(pass, pass.before, slo)},
                                  {figure_text(pass, pass.after, slo)},
                                  quality_cell(pass),
                                  fate_cell(pass)});
    std::string sentence = fmt::format("{}: {}", number, pass.proposal.change.effect);
    if (pass.proposal.predicted)
      sentence += fmt::format(" Predicted: {}.", figure_text(pass, *pass.proposal.predicted));
    sentence += drift_text(pass, slo);
    if (pass.quality) sentence += fmt::format(" With it, {}.", quality_text(*pass.quality));
    if (!pass.rejection.empty()) sentence += fmt::format(" The server said: {}.", pass.rejection);
    chapter.sentences.push_back(std::move(sentence));
  }
  return chapter;
}

std::string verdict_text(const Trial& trial, const run::Slo& slo) {
  const Standing standing = standing_of(*trial.run, slo);
  if (standing.refused == 0 || standing.verdict.met != true) return standing.verdict.sentence();
  return fmt::format("Target missed: the server refused {}.", counted(standing.refused, "request"));
}

Chapter confirmation_chapter(const Tuning& tuning) {
  Chapter chapter{"confirmation", "Confirmation"};
  for (const auto& [trial, unseen, quality, within_budget] : tuning.confirmations) {
    chapter.sentences.push_back(
        fmt::format("On {} {} ({}). {}", counted(trial.slice.requests, "request"),
                    unseen ? "that tuning had not seen" : "that repeat earlier ones, as the workload has too few",
                    trial.name, verdict_text(trial, tuning.goal.slo)));
    if (!quality) continue;
    chapter.sentences.push_back(fmt::format("On those, {}: {} the budget of {:g} points.", quality_text(*quality),
                                            within_budget ? "within" : "over",
                                            100 * tuning.goal.max_quality_loss.value_or(0)));
    if (!quality->low_accuracy) continue;
    chapter.sentences.push_back(fmt::format("The untuned accuracy is only {}, so agreement stands in for it.",
                                            format_share(quality->low_accuracy)));
  }
  return chapter;
}

Chapter capacity_chapter(const Tuning& tuning, std::optional<double> hourly_price) {
  Chapter chapter{"capacity", "Capacity plan", {"ll"}};
  if (tuning.stop == Tuning::Stop::met) return chapter;
  if (!tuning.simulated) {
    chapter.sentences.emplace_back("`miser measure --sweep` finds the rate at which this config meets the target.");
    return chapter;
  }
  if (!tuning.capacity) {
    chapter.sentences.emplace_back(
        "No rate meets the target, because requests fail even when they come one at a time.");
    return chapter;
  }
  const Capacity& plan = *tuning.capacity;
  const auto add = [&](std::string name, Cell value) {
    chapter.table.rows.push_back({{std::move(name)}, std::move(value)});
  };
  add("for the target", {plan.slo.text(), plan.alone ? "relaxed" : ""});
  add("one machine holds", {fmt::format("{} requests/s{}", format_number(plan.rate),
                                        plan.clients ? " from " + counted(*plan.clients, "client") : ""),
                            plan.confirmed ? "measured in " + plan.confirmed->name : "simulated only"});
  add("replicas needed", {std::to_string(plan.replicas)});
  if (plan.alone) {
    chapter.sentences.push_back(
        "No number of replicas meets the target itself. Simulated with one request at a time: " +
        plan.alone->sentence());
  }
  if (!hourly_price) {
    chapter.sentences.emplace_back("--hourly-price adds the cost of a million tokens.");
    return chapter;
  }
  add("cost an hour",
      {format_number(plan.replicas * *hourly_price), fmt::format("at {} a machine", format_number(hourly_price))});
  add("cost of a million tokens",
      {format_number(plan.per_million(plan.prompt_tokens + plan.output_tokens, *hourly_price)),
       "prompt and output, at that rate"});
  add("cost of a million output tokens", {format_number(plan.per_million(plan.output_tokens, *hourly_price))});
  return chapter;
}

Chapter advice_chapter(const Tuning& tuning) {
  Chapter chapter{"advice", "What is left"};
  if (tuning.stop == Tuning::Stop::met) return chapter;
  chapter.sentences.push_back(isolate::diagnose(*tuning.result.run, tuning.goal.slo).headline);
  if (tuning.stop == Tuning::Stop::time_budget)
    chapter.sentences.emplace_back("A longer --time-budget allows more passes.");
  if (const std::optional<Proposal>& hint = tuning.hint) {
    const bool enough = hint->predicted && hint->predicted->met();
    chapter.sentences.push_back(fmt::format("With --max-quality-loss, the next change would be {}{}.",
                                            hint->change.text(),
                                            enough ? ", which is predicted to meet the target" : ""));
  }
  return chapter;
}

Chapter upstream_chapter(const Tuning& tuning) {
  Chapter chapter{"upstream", "For whoever runs the upstream"};
  for (const isolate::Action& action : tuning.upstream_advice.value_or(std::vector<isolate::Action>())) {
    chapter.sentences.push_back(action.advice + (action.setting.empty() ? "" : " Try: " + action.setting));
  }
  return chapter;
}

}  // namespace

std::string pass_begun(const Pass& pass, const run::Slo& slo) {
  const std::optional<Standing>& predicted = pass.proposal.predicted;
  return fmt::format("{} is {}, cause {}; trying {}{}", figure_name(pass), figure_text(pass, pass.before, slo),
                     cause_text(pass), short_text(pass.proposal.change),
                     predicted ? ", predicted " + figure_text(pass, *predicted) : "");
}

std::string pass_ended(const Pass& pass, const run::Slo& slo) {
  if (!pass.after) return "rejected: " + pass.rejection;
  return fmt::format("{}; {} is {}{}", fate_cell(pass).text, figure_name(pass), figure_text(pass, pass.after, slo),
                     pass.quality ? ", and " + quality_text(*pass.quality) : "");
}

std::vector<std::string> reasons_for(const Pass& pass, const run::Slo& slo) {
  std::vector<std::string> reasons = {
      pass.proposal.change.effect,
      fmt::format("Cause: {}. {} went from {} to {}.{}", cause_text(pass), figure_name(pass),
                  figure_text(pass, pass.before, slo), figure_text(pass, pass.after, slo), drift_text(pass, slo))};
  if (pass.quality) reasons.push_back(fmt::format("With it, {}.", quality_text(*pass.quality)));
  return reasons;
}

std::string headline_of(const Tuning& tuning) {
  const auto changes = std::ranges::count(tuning.passes, Pass::Fate::kept, &Pass::fate);
  const std::string verdict = verdict_text(tuning.result, tuning.goal.slo);
  if (tuning.stop == Tuning::Stop::met) {
    return fmt::format(
        "{} {}", verdict,
        changes == 0 ? "Nothing had to change." : fmt::format("It took {}.", counted(changes, "change")));
  }
  return fmt::format("{} {} after {}.", verdict,
                     tuning.stop == Tuning::Stop::time_budget ? "The time budget is spent"
                     : tuning.upstream_advice                 ? "No lever of the gateway is left"
                                                              : "No lever is left on one machine",
                     counted(changes, "change"));
}

report::Story story_of(const Tuning& tuning, std::optional<double> hourly_price) {
  const run::Run& untuned = *tuning.trials.front().run;
  const run::Phase& load = untuned.phases[static_cast<size_t>(untuned.main_phase)];
  return {{headline_of(tuning), "", tuning.stop == Tuning::Stop::met ? Tone::good : Tone::bad},
          {fmt::format("{} at {}. Untuned: {}", untuned.endpoint.model, report::load_text(load.rate, load.concurrency),
                       verdict_text(tuning.trials.front(), tuning.goal.slo)),
           fmt::format("{}{} in {}", counted(std::ssize(tuning.trials), "real run"),
                       tuning.simulated ? " and " + counted(tuning.simulations, "simulated candidate") : "",
                       run::format_ms(tuning.elapsed_ms))},
          {passes_chapter(tuning), confirmation_chapter(tuning), capacity_chapter(tuning, hourly_price),
           advice_chapter(tuning), upstream_chapter(tuning)}};
}

}  // namespace miser::tune
