#include "loop/measure/client/secrets.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cctype>

#include "core/base/words.h"
#include "core/net/url.h"

namespace miser::measure {
namespace {

constexpr size_t kTellingRun = 8;

std::string base64_of(const std::string& text) {
  std::vector<unsigned char> encoded(text.size() / 3 * 4 + 5);
  const int size = EVP_EncodeBlock(encoded.data(), reinterpret_cast<const unsigned char*>(text.data()),
                                   static_cast<int>(text.size()));
  return {encoded.begin(), encoded.begin() + size};
}

// For each byte of `text`, whether it belongs to an echo of `secret`.
void mark_echoes(std::string_view text, std::string_view secret, std::vector<bool>& hidden) {
  const size_t run = std::min(secret.size(), kTellingRun);
  const auto in_word = [text](size_t at) {
    return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
  };
  for (size_t at = 0; at + run <= text.size(); ++at) {
    if (secret.find(text.substr(at, run)) == std::string_view::npos) continue;
    if (run < kTellingRun && (in_word(at - 1) || in_word(at + run))) continue;
    std::fill_n(hidden.begin() + static_cast<ptrdiff_t>(at), run, true);
  }
}

}  // namespace

Secrets::Secrets(const Target& target) {
  add(target.key);
  for (const std::string& header : target.headers) {
    const std::string value = header.substr(header.find(':') + 1);
    add(value);
    for (const std::string& word : base::split(value, ' ')) add(word);
  }
  const Result<net::Url> url = net::Url::parse(target.url);
  if (!url.ok()) return;
  std::vector<std::string> encoded = {url->user, url->password, url->query};
  for (const std::string& pair : base::split(url->query, '&')) encoded.push_back(pair.substr(pair.find('=') + 1));
  for (const std::string& part : encoded) {
    add(part);
    add(net::unescape_url(part));
  }
  if (!url->user.empty() || !url->password.empty()) add(base64_of(net::unescape_url(url->user + ":" + url->password)));
}

void Secrets::add(std::string_view secret) {
  secret = base::trimmed(secret);
  if (!secret.empty() && std::ranges::count(secrets_, secret) == 0) secrets_.emplace_back(secret);
}

std::string Secrets::quote(std::string_view text) const {
  text = base::trimmed(text);
  const std::string_view start = text.substr(0, kMaxQuotedBytes + 2 * kTellingRun);
  std::vector<bool> hidden(start.size());
  for (const std::string& secret : secrets_) mark_echoes(start, secret, hidden);

  size_t size = std::min(start.size(), kMaxQuotedBytes);
  while (size > 0 && size < start.size() && (start[size] & 0xC0) == 0x80) --size;  // not inside a character
  std::string line;
  for (size_t at = 0; at < size; ++at) {
    const bool blank = static_cast<unsigned char>(start[at]) <= ' ' || start[at] == 0x7F;
    if (hidden[at]) {
      if (at == 0 || !hidden[at - 1]) line += "***";
    } else if (!blank || !line.ends_with(' ')) {
      line += blank ? ' ' : start[at];
    }
  }
  return size < text.size() ? line + "..." : line;
}

}  // namespace miser::measure
