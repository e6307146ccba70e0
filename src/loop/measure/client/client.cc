#include "loop/measure/client/client.h"

#include <algorithm>
#include <array>
#include <list>
#include <random>

#include "core/base/words.h"
#include "core/run/kept_text.h"
#include "loop/measure/client/metrics.h"
#include "loop/measure/client/reply_reader.h"
#include "loop/measure/client/request_body.h"
#include "loop/measure/client/transport.h"

namespace miser::measure {
namespace {

constexpr std::chrono::seconds kScrapeTimeout{5};
// How long a body may stay open after its last event, before its connection is given up.
constexpr double kLingerMs = 250;
constexpr double kFarthestMomentMs = 1e12;  // fits the clock

bool has_own_traceparent(const Target& target) {
  return std::ranges::any_of(
      target.headers, [](const std::string& line) { return base::lower_case(line).starts_with("traceparent:"); });
}

std::mt19937_64 freshly_seeded() {
  std::random_device device;
  std::seed_seq seeds{device(), device(), device(), device()};
  return std::mt19937_64(seeds);
}

class HttpCalls final : public Client {
 public:
  HttpCalls(Target target, const ServerFacts& facts, Transport transport)
      : target_(std::move(target)),
        dialect_(facts.dialect),
        faults_(target_, transport.address.route(), facts.models),
        transport_(std::move(transport)) {}

  double now() const override { return moment_of(base::Clock::now()); }

  Timer at(double moment, std::function<void()> action) override {
    const std::chrono::duration<double, std::milli> offset(std::clamp(moment, -kFarthestMomentMs, kFarthestMomentMs));
    // The extra tick keeps now() from rounding to just under `moment`.
    return transport_.loop->at(origin_ + std::chrono::ceil<base::Duration>(offset) + base::Duration(1),
                               std::move(action));
  }

  void cancel(Timer timer) override { transport_.loop->cancel(timer); }

  void start(const Call& call, run::Record record, std::function<void(Reply)> done) override {
    Result<std::string> body = dialect_.tensors ? dialect_.tensors->bytes : request_body(target_, dialect_, call);
    if (!body.ok()) {
      record.sent = record.ended = now();
      record.outcome = run::Outcome::malformed;
      // A run keeps whole what follows this lead. A template's error may quote the prompt, so it goes without.
      const char* const lead = target_.api == Api::custom ? "" : "miser cannot write the request: ";
      record.error = lead + faults_.secrets().quote(body.error().message);
      return transport_.loop->defer([record = std::move(record), done = std::move(done)] { done({record}); });
    }
    const std::string traceparent = starts_traces_ ? start_trace(record) : "";
    const auto open =
        calls_.insert(calls_.end(), {ReplyReader(target_, faults_, call, std::move(record)), std::move(done)});
    if (!target_.keep_text && !dialect_.tensors) open->body = *body;
    net::AsyncHttp::Request request = transport_.address.call(*std::move(body));
    if (starts_traces_) request.headers.push_back(traceparent);
    open->id = transport_.http->send(
        std::move(request),
        [this, open](const net::ReplyHead& head, std::string_view piece, base::TimePoint read_at) {
          take(*open, head, piece, moment_of(read_at));
        },
        [this, open](const net::AsyncHttp::Ending& ending) { end(open, ending); });
    if (call.cancel_after_ms) {
      open->timer = at(now() + *call.cancel_after_ms, [this, open] { hang_up(*open, run::Outcome::cancelled); });
    }
  }

  void interrupt() override {
    for (OpenCall& open : calls_) hang_up(open, run::Outcome::interrupted);
  }

  void scrape(std::function<void(std::optional<run::MetricsSample>)> done) override {
    net::AsyncHttp::Request request = transport_.address.at_root("/metrics");
    request.timeout = kScrapeTimeout;
    transport_.fetch(std::move(request), [this, done = std::move(done)](const Transport::Page& page) {
      run::MetricsSample sample = read_metrics(page.ok() ? page.body : "");
      sample.at = moment_of(page.ending.ended);
      done(sample.values.empty() ? std::nullopt : std::optional(std::move(sample)));
    });
  }

  void run() override { transport_.loop->run(); }
  void stop() override { transport_.loop->stop(); }
  double longest_stall_ms() const override { return base::to_ms(transport_.loop->longest_stall()); }

 private:
  struct OpenCall {
    ReplyReader reader;
    std::function<void(Reply)> done;
    std::string body;  // to find its echoes in an error
    net::AsyncHttp::Id id = 0;
    Timer timer = 0;  // to hang up
    run::Outcome if_hung_up = run::Outcome::cancelled;
  };

  double moment_of(base::TimePoint time) const { return base::to_ms(time - origin_); }

  // Returns the header of W3C Trace Context. The trace is sampled, and neither id may be all zeros.
  std::string start_trace(run::Record& record) {
    record.trace_id = fmt::format("{:016x}{:016x}", ids_() | 1U, ids_());
    return fmt::format("traceparent: 00-{}-{:016x}-01", record.trace_id, ids_() | 1U);
  }

  void hang_up(OpenCall& open, run::Outcome outcome) {
    open.if_hung_up = outcome;
    transport_.http->hang_up(open.id);
  }

  void take(OpenCall& open, const net::ReplyHead& head, std::string_view piece, double read_at) {
    if (open.reader.settled()) return;
    open.reader.take(head, piece, read_at);
    if (!open.reader.settled()) return;
    cancel(open.timer);
    if (open.reader.unwanted()) return transport_.http->hang_up(open.id);
    open.timer = at(read_at + kLingerMs, [this, id = open.id] { transport_.http->hang_up(id); });
  }

  void end(std::list<OpenCall>::iterator place, const net::AsyncHttp::Ending& ending) {
    OpenCall open = std::move(*place);
    calls_.erase(place);
    cancel(open.timer);
    const double ended = moment_of(ending.ended);
    if (ending.kind == net::AsyncHttp::Ending::Kind::hung_up) open.reader.abandon(open.if_hung_up, ended);
    Reply reply = std::move(open.reader).finish(ending.head, faults_.of_transport(ending), ended);
    run::Record& record = reply.record;
    if (!target_.keep_text) run::drop_echoes(record, std::array<std::string_view, 2>{open.body, reply.text});
    record.sent = moment_of(ending.started);
    if (ending.answered) record.headers = moment_of(*ending.answered);
    record.connection.reused = ending.connected && !ending.opening;
    if (const auto& opening = ending.opening) {
      record.connection.dns = base::to_ms(opening->dns);
      record.connection.connect = base::to_ms(opening->connect);
      if (opening->tls) record.connection.tls = base::to_ms(*opening->tls);
    }
    open.done(std::move(reply));
  }

  Target target_;
  bool starts_traces_ = !has_own_traceparent(target_);
  std::mt19937_64 ids_ = freshly_seeded();
  Dialect dialect_;
  Faults faults_;
  std::list<OpenCall> calls_;
  Transport transport_;
  base::TimePoint origin_ = base::Clock::now();
};

}  // namespace

Result<std::unique_ptr<Client>> Client::open(const Target& target, const ServerFacts& facts) {
  Target settled = target;
  if (!facts.endpoint.model.empty()) settled.model = facts.endpoint.model;
  if (const auto& tensors = facts.dialect.tensors) {
    settled.api = Api::tensors;
    settled.headers.insert(settled.headers.end(),
                           {"Content-Type: application/octet-stream",
                            fmt::format("Inference-Header-Content-Length: {}", tensors->header_length)});
  }
  MISER_TRY(check(settled));
  MISER_ASSIGN(Transport transport, Transport::open(settled));
  return std::make_unique<HttpCalls>(std::move(settled), facts, std::move(transport));
}

}  // namespace miser::measure
