#include "serving/server/page.h"

#include <utility>

namespace miser::server {

std::optional<PageFile> page_file(std::string_view path) {
  static constexpr std::pair<std::string_view, std::string_view> kFiles[] = {
#include "page_files.inc"
  };
  constexpr std::string_view kFolder = "/page/";
  if (path == "/" || path == "//") return PageFile{"text/html; charset=utf-8", kFiles[0].second};
  for (const auto& [name, text] : kFiles) {
    if (!path.starts_with(kFolder) || path.substr(kFolder.size()) != name || name.ends_with(".html")) continue;
    return PageFile{name.ends_with(".css") ? "text/css; charset=utf-8" : "text/javascript; charset=utf-8", text};
  }
  return std::nullopt;
}

}  // namespace miser::server
