#include "serving/upstream/attempt.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/base/words.h"

namespace miser::upstream {
namespace {

constexpr size_t kMostErrorBytes = size_t{64} << 10;
constexpr size_t kMostCheckedBytes = size_t{256} << 10;  // more would hold up the other streams
constexpr auto kLinger = std::chrono::seconds(1);        // for the body's end after its last event
constexpr auto kLongestReply = std::chrono::hours(24);
constexpr int kLongestRetryAfter = 60;

Error cut_short(std::string_view why) { return {ErrorKind::upstream, std::string(why), "", "upstream_cut"}; }

bool is_document(std::string_view text) {
  text = base::trimmed(text);
  if (text.size() <= kMostCheckedBytes) return Json::accept(text);
  return (text.front() == '{' && text.back() == '}') || (text.front() == '[' && text.back() == ']');
}

}  // namespace

Attempt::Attempt(Link& link, std::shared_ptr<Pool> pool, Pool::Choice choice, std::shared_ptr<Listener> listener,
                 int choices)
    : link_(link),
      pool_(std::move(pool)),
      choice_(std::move(choice)),
      listener_(std::move(listener)),
      reply_(choices) {}

void Attempt::send(const api::Request& request, const PromptPrint& prompt) {
  Worker& to = worker();
  to.last_asked[member().model] = to.last_sent = last_heard_ = sent_ = base::Clock::now();
  wire::UpstreamRequest outgoing = wire::upstream_request(request, member().model, to.dialect, sent_);
  verbatim_ = !request.verbatim.empty();
  prompt_tokens_ = api::estimated_tokens(prompt.bytes);
  warnings_ = std::move(outgoing.warnings);
  net::AsyncHttp::Request post = to.request(outgoing.route, link_.options);
  post.body = std::move(outgoing.body);
  post.timeout = kLongestReply;
  if (!request.traceparent.empty()) post.headers.push_back("traceparent: " + request.traceparent);
  id_ = link_.http->send(std::move(post), std::bind_front(&Attempt::take, shared_from_this()),
                         std::bind_front(&Attempt::take_end, shared_from_this()));
  ++to.open;
  ++to.requests;
  to.unread_bytes += choice_.own_bytes;
  to.prefixes.add(prompt);
  to.breaker.sent(sent_);
  waiting_ = to.on_silence.insert(to.on_silence.end(), [listener = std::weak_ptr(listener_)] {
    if (const auto alive = listener.lock()) alive->worker_fell_silent();
  });
}

void Attempt::take(const net::ReplyHead& head, std::string_view piece, base::TimePoint read_at) {
  if (!listener_) return;
  if (!streamed_)
    streamed_ = head.status == 200 && !verbatim_ && head.header("content-type").find("json") == std::string::npos;
  if (*streamed_) {
    const Status framed = events_.feed(piece, [&](std::string_view type, std::string_view data) {
      last_heard_ = read_at;
      take_event(type, data);
    });
    if (!framed.ok()) fail(cut_short(framed.error().message));
  } else if (head.status != 200) {
    held_ += piece.substr(0, kMostErrorBytes - held_.size());
    if (held_.size() == kMostErrorBytes) link_.http->hang_up(id_);
  } else if ((held_ += piece).size() > kMaxHeldBytes) {
    fail(cut_short("its reply is longer than " + base::format_bytes(kMaxHeldBytes)));
  }
}

void Attempt::take_event(std::string_view type, std::string_view data) {
  if (!listener_ || data.empty() || type == "ping") return;
  if (base::trimmed(data) == "[DONE]") return conclude();
  if (type == "error") return fail(wire::upstream_error(std::nullopt, data));
  Result<std::vector<api::Delta>> deltas = reply_.read(data);
  if (!deltas.ok()) return fail(deltas.error());
  for (api::Delta& delta : *deltas) pass_on(std::move(delta));
}

void Attempt::pass_on(api::Delta delta) {
  if (!listener_) return;
  if (delta.says_anything() || delta.finish) {
    last_token_ = last_heard_;
    if (!first_token_) {
      first_token_ = last_heard_;
      stop_waiting();
      pool_->learn(choice_, last_heard_ - sent_, last_heard_);
    }
  }
  std::shared_ptr(listener_)->heard(*this, std::move(delta));
}

void Attempt::take_end(const net::AsyncHttp::Ending& ending) {
  using Kind = net::AsyncHttp::Ending::Kind;
  link_.loop.cancel(linger_);
  id_ = 0;
  if (!listener_) return;
  const int status = ending.head.status;
  if (ending.kind == Kind::unreachable || ending.kind == Kind::untrusted) {
    worker_gone_ = true;
    worker().went_down(ending.reason);
    return fail({ErrorKind::upstream, "it cannot be reached: " + ending.reason, "", "upstream_unreachable"});
  }
  if (status != 0 && status != 200) {
    Error error = wire::upstream_error(status, held_);
    error.retry_after =
        std::clamp(base::parse_number<int>(ending.head.header("retry-after")).value_or(1), 0, kLongestRetryAfter);
    if (error.kind == ErrorKind::overloaded)
      worker().busy_until = ending.ended + std::chrono::seconds(error.retry_after);
    worker_gone_ = error.code == "shutting_down" || error.code == "model_loading";
    if (worker_gone_) worker().went_down(error.message);
    return fail(error);
  }
  if (ending.kind != Kind::complete && !reply_.complete()) {
    worker_gone_ = true;
    return fail(cut_short("the connection broke: " + ending.reason));
  }
  last_heard_ = ending.ended;
  events_.finish(std::bind_front(&Attempt::take_event, this));
  if (streamed_ == false) take_whole();
  conclude();
}

// Some servers answer a stream's request with one document, and some stream under any content type.
void Attempt::take_whole() {
  const std::string whole = std::exchange(held_, {});
  streamed_ = !verbatim_ && whole.starts_with("data:");
  if (*streamed_) return take({}, whole + "\n\n", last_heard_);
  if (!verbatim_) return take_event("", whole);
  if (!is_document(whole)) return fail({ErrorKind::upstream, "its reply is not JSON", "", "upstream_malformed"});
  prompt_tokens_ = wire::stated_prompt_tokens(whole).value_or(0);
  pass_on({.text = whole, .finish = api::FinishReason::stop});
}

void Attempt::conclude() {
  if (!listener_) return;
  if (!first_token_ || !(verbatim_ || reply_.complete())) return fail(cut_short("its reply stopped without an ending"));
  api::Finished finished = verbatim_ ? api::Finished{.usage = {prompt_tokens_}, .remote = api::Remote()}
                                     : std::move(reply_).finish(prompt_tokens_);
  finished.timeline = {.scheduled = sent_, .first_token = *first_token_, .last_token = last_token_};
  finished.warnings.insert(finished.warnings.end(), warnings_.begin(), warnings_.end());
  if (finished.remote) finished.remote->round_trip = worker().round_trip;
  if (worker().breaker.open()) base::log("the upstream {} answers again", worker().name);
  worker().breaker.succeeded();
  worker().up = worker().healthy;
  if (id_ != 0) linger_ = link_.loop.at(last_heard_ + kLinger, [&link = link_, id = id_] { link.http->hang_up(id); });
  settle()->ended(*this, std::move(finished));
}

Error Attempt::blame(Error error) {
  Worker& culprit = worker();
  const std::string& key = culprit.spec.key;
  for (size_t at = 0; !key.empty() && (at = error.message.find(key, at)) != std::string::npos; at += 3)
    error.message.replace(at, key.size(), "***");
  if (error.kind == ErrorKind::invalid) return error;
  if (error.kind != ErrorKind::not_found) ++culprit.failures;
  if (error.kind != ErrorKind::not_found && error.kind != ErrorKind::overloaded) {
    const bool was_open = culprit.breaker.open();
    culprit.breaker.failed(base::Clock::now(), link_.options.breaker_failures);
    if (culprit.breaker.open()) culprit.up = false;
    if (culprit.breaker.open() && !was_open) base::log("the upstream {} keeps failing, and gets a pause", culprit.name);
  }
  return error.within("the upstream " + culprit.name);
}

void Attempt::fail(const Error& error) {
  if (!listener_) return;
  link_.http->hang_up(id_);
  const Error blamed = blame(error);
  settle()->ended(*this, blamed);
}

Error Attempt::time_out(std::string_view what, base::Duration limit, std::string code) {
  drop();
  return blame({ErrorKind::timeout, fmt::format("{} {:g} s", what, base::to_seconds(limit)), "", std::move(code)});
}

void Attempt::drop() {
  if (!listener_) return;
  // To have lost, it was at least this slow.
  if (!first_token_ && base::Clock::now() - sent_ > choice_.predicted && pool_->trained()) {
    worker().slowness.learn((base::Clock::now() - sent_) / choice_.predicted, base::Clock::now());
  }
  link_.http->hang_up(id_);
  settle();
}

void Attempt::stop_waiting() {
  if (!waiting_) return;
  worker().on_silence.erase(*waiting_);
  waiting_.reset();
  worker().unread_bytes -= choice_.own_bytes;
}

std::shared_ptr<Attempt::Listener> Attempt::settle() {
  stop_waiting();
  --worker().open;
  if (!link_.queue.empty()) link_.loop.defer([&link = link_] { link.make_room(1); });
  return std::exchange(listener_, nullptr);
}

}  // namespace miser::upstream
