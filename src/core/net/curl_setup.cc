#include "core/net/curl_setup.h"

#include <curl/curl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <new>

#include "core/base/words.h"

namespace miser::net::curl_setup {
namespace {

// Either may be empty.
struct Certificates {
  std::string file;
  std::string folder;
};

// The curl program reads these variables, but the library does not.
Certificates named_certificates() {
  const std::string bundle = base::environment_variable("CURL_CA_BUNDLE");
  return {bundle.empty() ? base::environment_variable("SSL_CERT_FILE") : bundle,
          base::environment_variable("SSL_CERT_DIR")};
}

using Store = std::unique_ptr<X509_STORE, decltype(&X509_STORE_free)>;

// Null if libcurl has another TLS library, or the certificates cannot be read; libcurl then reports that itself.
Store load_certificates() {
  const curl_version_info_data& built = *curl_version_info(CURLVERSION_NOW);
  const auto& [file, folder] = named_certificates();
  Store store(X509_STORE_new(), X509_STORE_free);
  if (!store || built.ssl_version == nullptr || !std::string_view(built.ssl_version).starts_with("OpenSSL") ||
      X509_STORE_load_locations(store.get(), file.empty() ? built.cainfo : file.c_str(),
                                folder.empty() ? built.capath : folder.c_str()) != 1) {
    ERR_clear_error();
    return {nullptr, X509_STORE_free};
  }
  X509_STORE_set_flags(store.get(), X509_V_FLAG_PARTIAL_CHAIN);  // as libcurl does
  return store;
}

CURLcode use_certificates(CURL* /*curl*/, void* context, void* store) {
  const bool set = SSL_CTX_set1_verify_cert_store(static_cast<SSL_CTX*>(context), store) == 1;
  return set ? CURLE_OK : CURLE_SSL_CACERT_BADFILE;
}

}  // namespace

bool start() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  return started == CURLE_OK;
}

void prepare(void* curl, const std::string& url) {
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "miser");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  const auto& [file, folder] = named_certificates();
  if (!file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, file.c_str());
  if (!folder.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
}

void share_certificates(void* curl) {
  static const Store store = load_certificates();
  if (!store) return;
  curl_easy_setopt(curl, CURLOPT_CAINFO, static_cast<char*>(nullptr));
  curl_easy_setopt(curl, CURLOPT_CAPATH, static_cast<char*>(nullptr));
  curl_easy_setopt(curl, CURLOPT_SSL_CTX_FUNCTION, &use_certificates);
  curl_easy_setopt(curl, CURLOPT_SSL_CTX_DATA, store.get());
}

std::shared_ptr<void> header_list(const std::vector<std::string>& headers) {
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> list(nullptr, curl_slist_free_all);
  for (const std::string& header : headers) {
    curl_slist* first = curl_slist_append(list.get(), header.c_str());
    if (first == nullptr) throw std::bad_alloc();
    if (!list) list.reset(first);
  }
  return list;
}

Error explain(int code, const char* detail) {
  const char* reason = *detail != '\0' ? detail : curl_easy_strerror(static_cast<CURLcode>(code));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    return invalid("{} (CURL_CA_BUNDLE, else SSL_CERT_FILE, names the certificates to trust)", reason);
  }
  return failure(ErrorKind::unavailable, "{}", reason);
}

}  // namespace miser::net::curl_setup
