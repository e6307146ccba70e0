#include "core/net/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <exception>
#include <new>

#include "core/base/words.h"

namespace miser::net {
namespace {

// libcurl refuses timeouts of more than 24 days.
constexpr std::chrono::seconds kLongestPatience = std::chrono::hours(24);

using Url = std::unique_ptr<CURLU, decltype(&curl_url_cleanup)>;
using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

std::string part_of(const Url& url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url.get(), part, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) return "";
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text;
}

struct Transfer {
  const HttpClient::OnBody* on_body = nullptr;
  HttpClient::Reply reply;
  Status status;
  std::exception_ptr exception;  // must not unwind through libcurl

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // interim replies and a proxy's come first
      reply = {.status = base::parse_number<int>(line.substr(line.find(' ') + 1, 3)).value_or(0)};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply.headers[base::lower_case(line.substr(0, colon))] = base::trimmed(line.substr(colon + 1));
    }
  }

  void take_body(std::string_view piece) { status = (*on_body)(reply, piece); }
};

template <void (Transfer::*take)(std::string_view)>
size_t receive(char* bytes, size_t size, size_t count, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  try {
    (transfer.*take)({bytes, size * count});
  } catch (...) {
    transfer.exception = std::current_exception();
  }
  return transfer.status.ok() && !transfer.exception ? size * count : 0;
}

HeaderList list_of(const std::vector<std::string>& headers) {
  HeaderList list(nullptr, curl_slist_free_all);
  for (const std::string& header : headers) {
    curl_slist* first = curl_slist_append(list.get(), header.c_str());
    if (first == nullptr) throw std::bad_alloc();
    if (!list) list.reset(first);
  }
  return list;
}

// The curl program reads these variables, but the library does not.
void trust_named_certificates(CURL* curl) {
  std::string file = base::environment_variable("CURL_CA_BUNDLE");
  if (file.empty()) file = base::environment_variable("SSL_CERT_FILE");
  if (!file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, file.c_str());
  const std::string folder = base::environment_variable("SSL_CERT_DIR");
  if (!folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
}

void configure(CURL* curl, const HttpClient::Request& request, Transfer& transfer) {
  const long patience = std::clamp(request.patience, std::chrono::seconds(1), kLongestPatience).count();
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.head_only ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "miser");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, patience);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, patience);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &receive<&Transfer::take_header>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &receive<&Transfer::take_body>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  trust_named_certificates(curl);
}

Error explain(CURLcode code, const std::string& origin, const char* detail) {
  const char* reason = *detail != '\0' ? detail : curl_easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    return invalid("{}: {} (CURL_CA_BUNDLE, else SSL_CERT_FILE, names the certificates to trust)", origin, reason);
  }
  return failure(ErrorKind::unavailable, "{}: {}", origin, reason);
}

}  // namespace

Result<std::string> origin_of(const std::string& url) {
  const Url parts(curl_url(), curl_url_cleanup);
  const bool parsed = parts && curl_url_set(parts.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
  const std::string scheme = parsed ? part_of(parts, CURLUPART_SCHEME) : "";
  if (scheme != "http" && scheme != "https") return invalid("not an http:// or https:// address");
  return fmt::format("{}://{}:{}", scheme, base::lower_case(part_of(parts, CURLUPART_HOST)),
                     part_of(parts, CURLUPART_PORT));
}

std::string escape_url_path(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
                       std::string_view("-._~/").find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return escaped;
}

std::string HttpClient::Reply::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Result<HttpClient::Reply> HttpClient::send(const Request& request, const OnBody& on_body) {
  MISER_ASSIGN(const std::string origin, origin_of(request.url));
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (!handle_ && started == CURLE_OK) handle_.reset(curl_easy_init(), curl_easy_cleanup);
  if (!handle_) return failure(ErrorKind::internal, "libcurl cannot start");
  CURL* curl = handle_.get();

  Transfer transfer{.on_body = &on_body};
  const HeaderList headers = list_of(request.headers);
  std::array<char, CURL_ERROR_SIZE> detail = {};
  configure(curl, request, transfer);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  const CURLcode code = curl_easy_perform(curl);
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) transfer.reply.location = location;
  curl_easy_reset(curl);  // it points at this function's variables

  if (transfer.exception) std::rethrow_exception(transfer.exception);
  MISER_TRY(transfer.status);
  if (code != CURLE_OK) return explain(code, origin, detail.data());
  return std::move(transfer.reply);
}

}  // namespace miser::net
