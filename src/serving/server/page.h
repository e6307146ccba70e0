#pragma once

#include <optional>
#include <string_view>

namespace miser::server {

struct PageFile {
  std::string_view type;
  std::string_view text;
};

// "/" is the page, and "/page/NAME" a file that it loads.
std::optional<PageFile> page_file(std::string_view path);

}  // namespace miser::server
