#include "core/run/segments.h"

#include <algorithm>
#include <numeric>

#include "core/base/words.h"
#include "core/run/usage.h"

namespace miser::run {
namespace {

// With fewer requests that ran alone, the envelope is fitted to all.
constexpr size_t kFewestAlone = 8;

// Allows for clock differences and rounding.
bool exceeds(double said, double seen) { return said > 1.02 * seen + 2; }

bool is_usable(const Record& record) { return succeeded(record) && !record.chunks.empty(); }

// Whether x varies enough to tell a line's intercept from its slope.
bool spreads(const std::vector<Point>& points, double least_range) {
  if (points.empty()) return false;
  const auto [least, most] = std::ranges::minmax(points, {}, &Point::x);
  return most.x >= 2 * least.x && most.x - least.x >= least_range;
}

// Fits a line whose slope and intercept are not negative.
Line rising_line(const std::vector<Point>& points, double p) {
  const Line line = *fit_line(points, p);
  if (line.slope >= 0 && line.intercept >= 0) return line;
  std::vector<double> values;
  values.reserve(points.size());
  for (const Point& point : points) values.push_back(line.slope < 0 ? point.y : point.y / std::max(point.x, 1.0));
  const double level = *percentile(std::move(values), p);
  return line.slope < 0 ? Line{.intercept = level} : Line{.slope = level};
}

// The least x from 0 to `most` at which a rising function reaches the target.
template <class Function>
double solve(Function function, double target, double most) {
  double least = 0;
  for (int step = 0; step < 50; ++step) {
    const double middle = (least + most) / 2;
    double& bound = function(middle) < target ? least : most;
    bound = middle;
  }
  return most;
}

// Empty unless /metrics counted about as many requests as were sent: otherwise its mean is of other traffic.
Ms metrics_mean(const Run& run, const std::string& stem, const Records& records) {
  const TimeWindow span = window_around(records);
  const auto seconds = counter_rise(run, stem + "_seconds", span);
  const auto count = counter_rise(run, stem + "_count", span);
  const auto sent = static_cast<double>(records.size());
  if (!seconds || !count || *count < sent / 2 || *count > sent * 2) return std::nullopt;
  return 1000 * *seconds / *count;
}

}  // namespace

bool is_own(const Stage& stage) {
  static constexpr std::array<std::string_view, 14> kNotOwn = {
      "total",     "app", "origin", "upstream",   "queue",    "prefill",    "decode",
      "inference", "llm", "model",  "generation", "generate", "completion", "ttft"};
  return std::ranges::count(kNotOwn, base::lower_case(stage.name)) == 0;
}

bool may_hide_prefill(const Record& record) {
  return !record.server.prefill && (record.tokens.estimated || !record.server.stages.empty());
}

OwnStages own_stages(const Record& record) {
  OwnStages own;
  double longest = 0;
  for (const Stage& stage : record.server.stages) {
    if (!is_own(stage)) continue;
    own.ms = own.ms.value_or(0) + std::max(0.0, stage.ms);
    longest = std::max(longest, stage.ms);
  }
  if (!own.ms || record.chunks.empty()) return own;
  // The stages had ended when the header that names them was sent.
  const double first = record.chunks.front().at - record.sent;
  const double room = record.headers ? *record.headers - record.sent : first;
  own.overlap = exceeds(*own.ms, room) && !exceeds(longest, room);
  // Headers that waited for the first chunk do not show when the stages ended, and only the longest is certain.
  if (own.overlap) own.ms = room < 0.9 * first ? room : longest;
  return own;
}

std::string_view name(Segment segment) {
  constexpr std::array<std::string_view, kSegments.size()> kNames = {"client", "network", "application", "unknown",
                                                                     "load",   "queue",   "prefill",     "decode"};
  return kNames[static_cast<size_t>(segment)];
}

std::string_view name(Source source) {
  constexpr std::array<std::string_view, 4> kNames = {"client", "server", "metrics", "inferred"};
  return kNames[static_cast<size_t>(source)];
}

// A segment keeps the source of its larger part.
double Splitter::Partial::take(Segment segment, double ms, Source source) {
  const auto index = static_cast<size_t>(segment);
  const double taken = std::clamp(ms, 0.0, left);
  if (!split.ms[index] || taken > *split.ms[index]) split.sources[index] = source;
  split.ms[index] = split.ms[index].value_or(0) + taken;
  left -= taken;
  return taken;
}

Splitter::Splitter(const Run& run) : run_(run), round_trip_(median(run.endpoint.round_trips_ms)) {
  std::vector<Records> phases(run.phases.size());
  for (const Record& record : run.requests) {
    sends_.push_back(record.sent);
    endings_.push_back(record.ended);
    if (is_usable(record) && record.phase < std::ssize(phases)) phases[record.phase].push_back(&record);
  }
  std::ranges::sort(sends_);
  std::ranges::sort(endings_);
  const Records records = basis();
  if (records.empty()) return;
  if (!run.endpoint.streamed) learn_per_token(records);
  learn_envelope(records);
  learn_overhead(records);
  learn_whether_it_queues();
  for (const Records& phase : phases) corrections_.push_back(calibrate(phase));
}

int Splitter::others(const Record& record) const {
  const auto up_to_send = [&](const std::vector<double>& moments) {
    return static_cast<int>(std::ranges::upper_bound(moments, record.sent) - moments.begin());
  };
  return std::max(0, up_to_send(sends_) - up_to_send(endings_) - 1);
}

// The requests that ran alone on a warm server, if they are enough and their prompts are not much shorter; else all.
Records Splitter::basis() const {
  Records all;
  Records alone;
  std::vector<double> lengths;
  double longest_alone = 0;
  for (const Record& record : run_.requests) {
    if (!is_usable(record)) continue;
    all.push_back(&record);
    lengths.push_back(prefill_tokens(record));
    const Phase* phase = record.phase < std::ssize(run_.phases) ? &run_.phases[record.phase] : nullptr;
    if (others(record) > 0 || (phase && (phase->kind == Phase::Kind::cold || phase->name == "after_idle"))) continue;
    alone.push_back(&record);
    longest_alone = std::max(longest_alone, lengths.back());
  }
  return alone.size() >= kFewestAlone && 2 * longest_alone >= *median(lengths) ? alone : all;
}

// The time of an unstreamed reply is linear in the lengths of prompt and output. Each slope is fitted in turn to the
// residual of the other.
void Splitter::learn_per_token(const Records& basis) {
  std::vector<Point> by_output;
  std::vector<Point> by_prompt;
  std::vector<double> times;
  for (const Record* record : basis) {
    if (!record->tokens.output || record->server.decode) continue;
    times.push_back(known_part(*record).left);
    by_output.push_back({*record->tokens.output - 1.0, times.back()});
    by_prompt.push_back({.x = prefill_tokens(*record)});
  }
  if (!spreads(by_output, 4)) return;
  for (int round = 0; round < 6; ++round) {
    const double slope = rising_line(by_output, 25).slope;
    for (size_t i = 0; i < times.size(); ++i) by_prompt[i].y = std::max(0.0, times[i] - slope * by_output[i].x);
    const double prompt_slope = rising_line(by_prompt, 25).slope;
    for (size_t i = 0; i < times.size(); ++i) by_output[i].y = std::max(0.0, times[i] - prompt_slope * by_prompt[i].x);
    per_token_ = slope;
  }
}

void Splitter::learn_envelope(const Records& basis) {
  std::vector<Point> points;
  for (const Record* record : basis) {
    const Partial known = known_part(*record);
    points.push_back({prefill_tokens(*record), known.left + known.split[Segment::prefill].value_or(0)});
  }
  // Alone, requests scatter around the line. Under load they lie above it, and only the lowest did not wait.
  const bool alone = std::ranges::all_of(basis, [this](const Record* record) { return others(*record) == 0; });
  envelope_ = rising_line(points, alone ? 25 : 0);

  // The intercept includes one forward pass, which takes about as long as a decode step. Anything beyond two steps is
  // overhead outside the model.
  const Ms token = per_token_ ? per_token_ : median(sample_of(Metric::tpot, basis).values());
  if (token && spreads(points, 64)) {
    overhead_ = std::max(0.0, envelope_->intercept - 2 * *token);
  } else if (may_hide_prefill(*basis.back())) {
    overhead_ = std::max(0.0, envelope_->at(points[points.size() / 2].x) - 2 * token.value_or(0));
  }
}

// Where the server states prefill, the overhead can be seen and need not be read off the envelope.
void Splitter::learn_overhead(const Records& basis) {
  std::vector<double> all;
  std::vector<double> alone;
  for (const Record* record : basis) {
    if (!record->server.prefill) continue;
    all.push_back(known_part(*record).left);
    if (others(*record) == 0) alone.push_back(all.back());
  }
  if (2 * all.size() <= basis.size()) return;
  overhead_ = alone.size() >= kFewestAlone ? *median(alone) : alone.empty() ? 0 : std::ranges::min(all);
}

void Splitter::learn_whether_it_queues() {
  std::vector<Point> points;
  for (const Record& record : run_.requests) {
    if (!is_usable(record) || record.server.queue) continue;
    points.push_back({static_cast<double>(others(record)),
                      known_part(record).left - (record.server.prefill ? 0 : expected_prefill(record))});
  }
  Trend trend;
  trend.add(points);
  queues_ = trend.z() >= Trend::kBeyondChance;
}

double Splitter::expected_prefill(const Record& record) const {
  constexpr double kLeast = 1e-3;  // so that a factor can scale it
  return envelope_ ? std::max(kLeast, envelope_->at(prefill_tokens(record)) - overhead_) : 0;
}

Splitter::Correction Splitter::calibrate(const Records& phase) const {
  Correction calibration;
  if (phase.empty() || run_.metrics.empty()) return calibration;
  std::vector<Point> points;  // the expected prefill, and the time that is left
  for (const Record* record : phase) {
    points.push_back({record->server.prefill ? 0 : expected_prefill(*record), known_part(*record).left});
  }
  const auto mean_of = [&](auto part) {
    const auto add = [&](double sum, const Point& point) { return sum + part(point); };
    return std::accumulate(points.begin(), points.end(), 0.0, add) / static_cast<double>(points.size());
  };
  if (const Ms prefill = metrics_mean(run_, "prefill", phase)) {
    const auto mean_prefill = [&](double factor) {
      return mean_of([&](const Point& point) { return std::min(point.y, factor * point.x); });
    };
    calibration.prefill_factor = solve(mean_prefill, *prefill, 1e7);
  }
  if (const Ms queue = metrics_mean(run_, "queue", phase)) {
    const double factor = calibration.prefill_factor.value_or(1);
    const auto less_mean_queue = [&](double not_queue) {
      return -mean_of([&](const Point& point) { return std::max(0.0, point.y - factor * point.x - not_queue); });
    };
    calibration.not_queue = solve(less_mean_queue, -*queue, std::ranges::max(points, {}, &Point::y).y);
  }
  return calibration;
}

Splitter::Partial Splitter::known_part(const Record& record) const {
  Partial partial{.left = std::max(0.0, *ttft(record))};
  partial.take(Segment::client, lag(record), Source::client);
  for (const Ms& part : {record.connection.dns, record.connection.connect, record.connection.tls}) {
    if (part) partial.take(Segment::network, *part, Source::client);
  }

  const ServerTimes& server = record.server;
  const std::array<std::pair<Segment, Ms>, 4> stated = {{{Segment::application, own_stages(record).ms},
                                                         {Segment::load, server.load},
                                                         {Segment::queue, server.queue},
                                                         {Segment::prefill, server.prefill}}};
  double sum = 0;
  for (const auto& [segment, ms] : stated) sum += std::max(0.0, ms.value_or(0));
  partial.split.impossible = exceeds(sum, partial.left) || exceeds(sum + server.decode.value_or(0), total(record));
  const double scale = sum > partial.left ? partial.left / sum : 1;
  for (const auto& [segment, ms] : stated) {
    if (ms) partial.take(segment, *ms * scale, Source::server);
  }
  if (round_trip_) partial.take(Segment::network, *round_trip_, Source::client);
  if (!run_.endpoint.streamed && server.total && !server.prefill) {
    const double inside = *server.total - server.load.value_or(0) - server.queue.value_or(0);
    partial.take(Segment::application, partial.left - inside, Source::inferred);
  }
  take_decode(record, partial);
  return partial;
}

void Splitter::take_decode(const Record& record, Partial& partial) const {
  const bool streamed = run_.endpoint.streamed;
  const double seen = std::max(0.0, record.ended - record.chunks.front().at);
  const auto add_seen = [&](Segment segment) {
    partial.left += seen;
    partial.take(segment, seen, Source::client);
  };
  if (streamed || seen > 0) add_seen(streamed ? Segment::decode : Segment::network);

  const int hidden = hidden_tokens(record);
  const Ms stated = record.server.decode;
  double& early = partial.split.early_decode;
  if (stated && (!streamed || hidden > 0)) {
    early = partial.take(Segment::decode, *stated - (streamed ? seen : 0), Source::server);
  } else if (stated && *stated > seen && !partial.split.impossible) {
    partial.split.held = partial.take(Segment::network, *stated - seen, Source::inferred);
  } else if (!streamed && per_token_ && record.tokens.output) {
    early = partial.take(Segment::decode, *per_token_ * (*record.tokens.output - 1), Source::inferred);
  } else if (const Ms token = tpot(record); token && hidden > 0) {
    early = partial.take(Segment::decode, *token * hidden, Source::inferred);
  }
}

SegmentTimes Splitter::split(const Record& record) const {
  if (record.chunks.empty()) return {.ms = {lag(record)}, .others = others(record)};
  Partial partial = known_part(record);
  partial.split.others = others(record);
  const Correction calibration = record.phase < std::ssize(corrections_) ? corrections_[record.phase] : Correction{};
  const auto source = [](bool from_metrics) { return from_metrics ? Source::metrics : Source::inferred; };

  if (!record.server.prefill) {
    partial.take(Segment::prefill, calibration.prefill_factor.value_or(1) * expected_prefill(record),
                 source(calibration.prefill_factor.has_value()));
  }
  if (!record.server.queue) {
    const double surplus = partial.left - calibration.not_queue.value_or(overhead_);
    const bool queued = calibration.not_queue || (queues_ && partial.split.others > 0);
    partial.take(Segment::queue, queued ? surplus : 0, source(calibration.not_queue.has_value()));
    partial.take(Segment::unknown, queued ? 0 : surplus, Source::inferred);
  }
  const bool prefill_is_known = record.server.prefill || calibration.prefill_factor;
  if (!prefill_is_known && may_hide_prefill(record)) partial.take(Segment::unknown, overhead_, Source::inferred);
  partial.take(Segment::application,
               prefill_is_known           ? partial.left
               : may_hide_prefill(record) ? 0
                                          : overhead_,
               Source::inferred);
  if (!prefill_is_known) partial.take(Segment::prefill, partial.left, Source::inferred);
  return partial.split;
}

}  // namespace miser::run
