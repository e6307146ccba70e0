#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/result.h"

// What the blocking and the asynchronous client share. `curl` is an easy handle.
namespace miser::net::curl_setup {

bool start();  // false if libcurl cannot

// Trusts the certificates of CURL_CA_BUNDLE, else SSL_CERT_FILE, else the system, and of SSL_CERT_DIR.
void prepare(void* curl, const std::string& url);

// After prepare(): reads those certificates once for the whole process. Left to itself, libcurl spends tens of
// milliseconds on them for every new connection.
void share_certificates(void* curl);

std::shared_ptr<void> header_list(const std::vector<std::string>& headers);

// A CURLcode and its error buffer in words: `invalid` for an untrusted certificate, else `unavailable`.
Error explain(int code, const char* detail);

}  // namespace miser::net::curl_setup
