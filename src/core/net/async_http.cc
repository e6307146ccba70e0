#include "core/net/async_http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <limits>
#include <new>
#include <system_error>
#include <unordered_map>

#include "core/base/machine.h"
#include "core/base/words.h"
#include "core/net/curl_setup.h"

namespace miser::net {
namespace {

using EndingKind = AsyncHttp::Ending::Kind;

// How much of one reply may be read and not yet parsed. The rest stays in the socket, which slows the sender.
constexpr size_t kMostWaitingBytes = size_t{1} << 20;

struct OpenRequest : std::enable_shared_from_this<OpenRequest> {
  EventLoop* loop = nullptr;
  AsyncHttp::Id id = 0;
  std::string body;
  std::shared_ptr<void> headers;
  std::shared_ptr<void> connect_to;
  std::array<char, CURL_ERROR_SIZE> detail{};
  AsyncHttp::OnPiece on_piece;
  AsyncHttp::OnEnd on_end;
  AsyncHttp::Ending ending;
  EventLoop::Timer deadline = 0;
  size_t waiting_bytes = 0;
  bool paused = false;
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl{curl_easy_init(), curl_easy_cleanup};

  size_t take_header(std::string_view line) {
    ending.head.take_line(line);
    if (!ending.answered && ending.head.status >= 200 && ending.connected) ending.answered = base::Clock::now();
    return line.size();
  }

  size_t take_body(std::string_view bytes) {
    paused = waiting_bytes > kMostWaitingBytes;
    if (paused) return CURL_WRITEFUNC_PAUSE;
    const base::TimePoint now = base::Clock::now();
    // Once a reply has begun, libcurl does not send the request again.
    if (!body.empty() && info<curl_off_t>(CURLINFO_SIZE_UPLOAD_T) >= std::ssize(body)) std::string().swap(body);
    loop->defer([self = shared_from_this(), piece = std::string(bytes), now] { self->hand_on(piece, now); });
    waiting_bytes += bytes.size();
    return bytes.size();
  }

  void hand_on(const std::string& piece, base::TimePoint read_at) {
    waiting_bytes -= piece.size();
    on_piece(ending.head, piece, read_at);
    if (waiting_bytes == 0 && std::exchange(paused, false) && curl) curl_easy_pause(curl.get(), CURLPAUSE_CONT);
  }

  template <size_t (OpenRequest::*take)(std::string_view)>
  static size_t receive(char* bytes, size_t size, size_t count, void* self) {
    try {
      return (static_cast<OpenRequest*>(self)->*take)({bytes, size * count});
    } catch (const std::bad_alloc&) {  // must not unwind through libcurl
      return 0;
    }
  }

  static int on_connected(void* self, char* /*peer*/, char* /*local*/, int /*peer_port*/, int /*local_port*/) {
    static_cast<OpenRequest*>(self)->ending.connected = base::Clock::now();
    return CURL_PREREQFUNC_OK;
  }

  void configure(AsyncHttp::Request request) {
    CURL* easy = curl.get();
    if (easy == nullptr) throw std::bad_alloc();
    curl_setup::prepare(easy, request.url.text());
    if (request.url.scheme == "https") curl_setup::share_certificates(easy);
    if (request.url.loopback()) curl_easy_setopt(easy, CURLOPT_PROXY, "");
    // HTTP/2 would put streams behind one another in one connection.
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    if (request.connect_timeout) {
      curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS,
                       static_cast<long>(std::max(1.0, base::to_ms(*request.connect_timeout))));
    }
    if (!request.address.empty()) {
      connect_to = curl_setup::header_list({"::" + request.address + ":"});
      curl_easy_setopt(easy, CURLOPT_CONNECT_TO, connect_to.get());
      curl_easy_setopt(easy, CURLOPT_PROXY, "");
    }
    if (request.small_buffers) {
      curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, 4096L);
      curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, 16384L);
    }
    if (request.body) {
      body = *std::move(request.body);
      curl_easy_setopt(easy, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
      curl_easy_setopt(easy, CURLOPT_POSTFIELDS, body.data());
      request.headers.emplace_back("Expect:");  // or a large body would wait for a 100
    }
    const auto offers_coding = [](const std::string& line) {
      return base::lower_case(line.substr(0, line.find(':'))) == "accept-encoding";
    };
    if (std::ranges::any_of(request.headers, offers_coding)) curl_easy_setopt(easy, CURLOPT_ACCEPT_ENCODING, "");
    headers = curl_setup::header_list(request.headers);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers.get());
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, detail.data());
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, &on_connected);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, &receive<&OpenRequest::take_header>);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, &receive<&OpenRequest::take_body>);
    for (const CURLoption context : {CURLOPT_PRIVATE, CURLOPT_PREREQDATA, CURLOPT_HEADERDATA, CURLOPT_WRITEDATA}) {
      curl_easy_setopt(easy, context, this);
    }
  }

  template <class T>
  T info(CURLINFO what) const {
    T value = 0;
    curl_easy_getinfo(curl.get(), what, &value);
    return value;
  }

  std::optional<AsyncHttp::Opening> opening() const {
    if (!ending.connected || info<long>(CURLINFO_NUM_CONNECTS) == 0) return std::nullopt;
    const std::chrono::microseconds resolved(info<curl_off_t>(CURLINFO_NAMELOOKUP_TIME_T));
    const std::chrono::microseconds connected(info<curl_off_t>(CURLINFO_CONNECT_TIME_T));
    const std::chrono::microseconds secured(info<curl_off_t>(CURLINFO_APPCONNECT_TIME_T));
    AsyncHttp::Opening phases{resolved, std::max(connected, resolved) - resolved};
    if (secured > connected) phases.tls = secured - connected;
    return phases;
  }

  std::pair<EndingKind, std::string> judge(CURLcode code) const {
    if (code == CURLE_OK) return {EndingKind::complete, ""};
    const Error error = curl_setup::explain(code, detail.data());
    if (error.kind == ErrorKind::invalid) return {EndingKind::untrusted, error.message};
    if (code == CURLE_COULDNT_CONNECT) {
      // libcurl's own words leave out the cause, and it has none when it could not make a socket.
      const auto cause = static_cast<int>(info<long>(CURLINFO_OS_ERRNO));
      return {EndingKind::unreachable, std::generic_category().message(cause != 0 ? cause : EMFILE)};
    }
    return {ending.connected && code != CURLE_SSL_CONNECT_ERROR ? EndingKind::broken : EndingKind::unreachable,
            error.message};
  }
};

// One multi handle, with its connections.
class ConnectionPool {
 public:
  // libcurl walks all of a handle's connections for each request, which at thousands of them outweighs the reading.
  static constexpr size_t kMaxRequests = 64;

  explicit ConnectionPool(EventLoop& loop) : loop_(loop), multi_(curl_multi_init()) {
    if (multi_ == nullptr) throw std::bad_alloc();
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, &on_socket);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, &on_timer);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
    // By default it closes idle connections whenever few requests are open.
    curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, static_cast<long>(std::numeric_limits<int>::max()));
  }
  ConnectionPool(const ConnectionPool&) = delete;
  ConnectionPool& operator=(const ConnectionPool&) = delete;

  ~ConnectionPool() {
    for (const auto& [id, request] : open_) detach(*request);
    curl_multi_cleanup(multi_);
    loop_.cancel(timer_);
  }

  bool has_room() const { return open_.size() < kMaxRequests; }

  void send(const std::shared_ptr<OpenRequest>& request, base::Duration timeout) {
    const AsyncHttp::Id id = request->id;
    open_[id] = request;
    request->ending.started = base::Clock::now();
    request->deadline = loop_.at(request->ending.started + timeout, [this, id, timeout] {
      end(id, EndingKind::timed_out, fmt::format("timed out after {:g} s", base::to_seconds(timeout)));
    });
    if (const CURLMcode code = curl_multi_add_handle(multi_, request->curl.get()); code != CURLM_OK) {
      end(id, EndingKind::unreachable, curl_multi_strerror(code));
    }
    act(CURL_SOCKET_TIMEOUT, 0);
  }

  // Nothing happens unless the request is open here.
  void end(AsyncHttp::Id id, EndingKind kind, std::string reason) {
    const auto node = open_.extract(id);
    if (!node) return;
    OpenRequest& request = *node.mapped();
    request.ending.ended = base::Clock::now();
    request.ending.kind = kind;
    request.ending.reason = std::move(reason);
    request.ending.opening = request.opening();
    detach(request);
    loop_.defer([ended = node.mapped()] { ended->on_end(ended->ending); });
  }

 private:
  // A socket that cannot be watched leaves its request to time out: an error from here would end every request.
  static int on_socket(CURL* /*easy*/, curl_socket_t socket, int what, void* context, void* /*own*/) {
    auto* self = static_cast<ConnectionPool*>(context);
    if (what == CURL_POLL_REMOVE) {
      self->loop_.unwatch(socket);
      return 0;
    }
    const int events =
        ((what & CURL_POLL_IN) != 0 ? EventLoop::kRead : 0) | ((what & CURL_POLL_OUT) != 0 ? EventLoop::kWrite : 0);
    std::ignore = self->loop_.watch(socket, events, [self, socket](int ready) {
      self->act(socket, ((ready & EventLoop::kRead) != 0 ? CURL_CSELECT_IN : 0) |
                            ((ready & EventLoop::kWrite) != 0 ? CURL_CSELECT_OUT : 0));
    });
    return 0;
  }

  static int on_timer(CURLM* /*multi*/, long ms, void* context) {
    auto* self = static_cast<ConnectionPool*>(context);
    self->loop_.cancel(self->timer_);
    if (ms >= 0) {
      self->timer_ = self->loop_.at(base::Clock::now() + std::chrono::milliseconds(ms),
                                    [self] { self->act(CURL_SOCKET_TIMEOUT, 0); });
    }
    return 0;
  }

  void act(curl_socket_t socket, int events) {
    int count = 0;
    curl_multi_socket_action(multi_, socket, events, &count);
    while (const CURLMsg* message = curl_multi_info_read(multi_, &count)) {
      OpenRequest* request = nullptr;
      curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &request);
      auto [kind, reason] = request->judge(message->data.result);
      end(request->id, kind, std::move(reason));
    }
  }

  void detach(OpenRequest& request) {
    loop_.cancel(request.deadline);
    curl_multi_remove_handle(multi_, request.curl.get());
    request.curl.reset();
  }

  EventLoop& loop_;
  CURLM* multi_;
  EventLoop::Timer timer_ = 0;
  std::unordered_map<AsyncHttp::Id, std::shared_ptr<OpenRequest>> open_;
};

// A request goes to the first pool with room, so a later pool opens connections only when the earlier ones are busy.
class PooledHttp final : public AsyncHttp {
 public:
  explicit PooledHttp(EventLoop& loop) : loop_(loop) {}

  Id send(Request request, OnPiece on_piece, OnEnd on_end) override {
    const auto sent = std::make_shared<OpenRequest>();
    const base::Duration timeout = request.timeout;
    sent->loop = &loop_;
    sent->id = ++last_id_;
    sent->on_piece = std::move(on_piece);
    sent->on_end = std::move(on_end);
    sent->configure(std::move(request));
    const auto roomy = std::ranges::find_if(pools_, &ConnectionPool::has_room);
    (roomy != pools_.end() ? *roomy : pools_.emplace_back(loop_)).send(sent, timeout);
    return sent->id;
  }

  void hang_up(Id id) override {
    for (ConnectionPool& pool : pools_) pool.end(id, EndingKind::hung_up, "");
  }

 private:
  EventLoop& loop_;
  std::deque<ConnectionPool> pools_;
  Id last_id_ = 0;
};

}  // namespace

Result<std::unique_ptr<AsyncHttp>> AsyncHttp::open(EventLoop& loop) {
  base::make_room_for_connections();
  if (!curl_setup::start()) return failure(ErrorKind::internal, "libcurl cannot start");
  return std::make_unique<PooledHttp>(loop);
}

}  // namespace miser::net
