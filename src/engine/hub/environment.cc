#include "engine/hub/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <initializer_list>

#include "core/base/file.h"
#include "core/base/words.h"
#include "core/net/http_client.h"

namespace miser::hub {
namespace {

std::string first_set(std::initializer_list<const char*> names, const std::string& otherwise = "") {
  for (const char* name : names) {
    if (std::string value = base::environment_variable(name); !value.empty()) return value;
  }
  return otherwise;
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = base::lower_case(first_set(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

// Replaces "~/", $NAME and ${NAME}. A variable that is not set stays as it is written.
std::string expand(const std::string& path) {
  constexpr const char* kNameLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  std::string text = expand_home(path);
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const size_t braces = text[at + 1] == '{' ? 1 : 0;
    const size_t start = at + 1 + braces;
    const size_t end = std::min(text.find_first_not_of(kNameLetters, start), text.size());
    const std::string value = base::environment_variable(text.substr(start, end - start));
    const bool known = !value.empty() && (braces == 0 || text[end] == '}');
    if (known) text.replace(at, end + braces - at, value);
    at += known ? value.size() : 1;
  }
  return text;
}

std::string hub_home() { return first_set({"HF_HOME"}, first_set({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"); }

Result<std::string> read_token() {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    const auto file = base::read_text_file(expand(first_set({"HF_TOKEN_PATH"}, hub_home() + "/token")));
    if (!file.ok() && file.error().kind != ErrorKind::not_found) return file.error();
    if (file.ok()) token = *file;
  }
  const std::string_view bare = base::trimmed(token);
  if (!base::is_visible_ascii(bare)) {
    return failure(ErrorKind::usage, "the Hugging Face token, from HF_TOKEN or the token file, must be one ASCII word");
  }
  return std::string(bare);
}

Result<std::chrono::seconds> read_patience(const char* name) {
  const std::string text = first_set({name}, "10");
  const int64_t seconds = base::parse_number<int64_t>(base::trimmed(text)).value_or(0);
  if (seconds < 1)
    return failure(ErrorKind::usage, "{} must be a whole number of seconds from 1 up, not \"{}\"", name, text);
  return std::chrono::seconds(seconds);
}

}  // namespace

std::string expand_home(const std::string& path) {
  if (!path.starts_with("~/")) return path;
  if (const std::string home = base::environment_variable("HOME"); !home.empty()) return home + path.substr(1);
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir + path.substr(1) : path;
}

Result<CacheOptions> cache_options() {
  CacheOptions options{
      .folder = expand(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hub_home() + "/hub")),
      .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .symlinks = !is_on({"HF_HUB_DISABLE_SYMLINKS"}),
  };
  if (options.folder.starts_with("~/")) return failure(ErrorKind::usage, "this user has no home folder: set HF_HOME");
  return options;
}

Result<RemoteOptions> remote_options() {
  RemoteOptions options{.endpoint = first_set({"HF_ENDPOINT"}, "https://huggingface.co")};
  options.endpoint.erase(options.endpoint.find_last_not_of('/') + 1);
  const auto origin = net::origin_of(options.endpoint);
  if (!origin.ok()) return failure(ErrorKind::usage, "HF_ENDPOINT is {}", origin.error().message);
  options.origin = *origin;
  MISER_ASSIGN(options.token, read_token());
  MISER_ASSIGN(options.metadata_patience, read_patience("HF_HUB_ETAG_TIMEOUT"));
  MISER_ASSIGN(options.download_patience, read_patience("HF_HUB_DOWNLOAD_TIMEOUT"));
  return options;
}

}  // namespace miser::hub
