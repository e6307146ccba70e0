#pragma once

#include <map>
#include <string>
#include <string_view>

namespace miser::net {

struct ReplyHead {
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  // by lower-case name; different values are joined by ", "

  std::string header(std::string_view name) const;  // empty if absent

  // A status line starts afresh, since interim replies and a proxy's come first.
  void take_line(std::string_view line);
};

}  // namespace miser::net
