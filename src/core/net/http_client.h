#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"

namespace miser::net {

// "https://host:443", of an http or https URL. It holds no password, path or query, so it is safe to log.
Result<std::string> origin_of(const std::string& url);

// Escapes every byte but letters, digits, "-._~" and "/".
std::string escape_url_path(std::string_view path);

// Sends one request at a time, blocks, and keeps connections open between requests. It follows no redirects.
// Trusts the certificates of CURL_CA_BUNDLE, else SSL_CERT_FILE, else the system, and of SSL_CERT_DIR.
class HttpClient {
 public:
  struct Request {
    std::string url;
    bool head_only = false;
    std::vector<std::string> headers;   // "Name: value"
    std::chrono::seconds patience{10};  // for the connection, and for each silence after it
  };

  struct Reply {
    int status = 0;
    std::map<std::string, std::string, std::less<>> headers;  // by lower-case name
    std::string location;                                     // of a redirect, as an absolute URL

    std::string header(std::string_view name) const;  // empty if absent
  };

  // Gets each piece of the body as it arrives. An error ends the request, and is its result.
  using OnBody = std::function<Status(const Reply& reply, std::string_view piece)>;

  // Any status is a reply. A failed or broken connection is `unavailable`; an untrusted certificate is `invalid`.
  Result<Reply> send(const Request& request, const OnBody& on_body);

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace miser::net
