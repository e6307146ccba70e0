#include "loop/tune/prediction.h"

#include "core/run/summary_json.h"
#include "core/run/units.h"
#include "loop/report/phrases.h"
#include "loop/tune/results.h"

namespace miser::tune {
namespace {

Prediction::Point point_of(double factor, const run::Run& run, const run::Slo& slo) {
  return {factor, run.phases[static_cast<size_t>(run.main_phase)], standing_of(run, slo)};
}

Json point_json(const Prediction::Point& point) {
  Json json = {{"factor", point.factor},
               {"rate", run::or_null(point.load.rate)},
               {"concurrency", run::or_null(point.load.concurrency)}};
  json.update(to_json(point.standing));
  return json;
}

report::Row point_row(const Prediction::Point& point, std::string source) {
  report::Row row = {{report::load_text(point.load.rate, point.load.concurrency)}, {std::move(source)}};
  for (const run::LimitVerdict& each : point.standing.verdict.limits) {
    row.push_back({run::format_ms(point.standing.figure(each.limit.name()))});
  }
  row.push_back({run::format_number(point.standing.goodput) + "/s"});
  row.push_back(report::met_cell(point.standing.met()));
  return row;
}

}  // namespace

Result<Prediction> predict(Bench& bench, const Trial& basis, const run::Slo& slo, const std::vector<double>& factors,
                           int64_t requests) {
  Prediction prediction{.basis = basis, .measured = point_of(1, *basis.run, slo), .requests = requests};
  for (const double factor : factors) {
    MISER_ASSIGN(const run::Run run, bench.simulate(basis.config, {0, requests, factor}, basis));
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

report::Story story_of(const Prediction& prediction) {
  report::Table table{.header = {"load", "source"}};
  for (const run::LimitVerdict& each : prediction.measured.standing.verdict.limits)
    table.header.push_back(each.limit.name());
  table.header.insert(table.header.end(), {"goodput", "target"});
  table.align.assign(table.header.size(), 'l');
  table.rows.push_back(point_row(prediction.measured, "measured"));
  for (const Prediction::Point& point : prediction.points) table.rows.push_back(point_row(point, "simulated"));
  return {{prediction.measured.standing.verdict.sentence()},
          {fmt::format("Each simulated run has {}.", report::counted(prediction.requests, "request"))},
          {{"prediction", "Under other loads", std::move(table)}}};
}

}  // namespace miser::tune
