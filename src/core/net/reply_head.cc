#include "core/net/reply_head.h"

#include "core/base/words.h"

namespace miser::net {

std::string ReplyHead::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

void ReplyHead::take_line(std::string_view line) {
  if (line.starts_with("HTTP/")) {
    *this = {.status = base::parse_number<int>(line.substr(line.find(' ') + 1, 3)).value_or(0)};
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    const std::string_view value = base::trimmed(line.substr(colon + 1));
    std::string& all = headers[base::lower_case(line.substr(0, colon))];
    if (all != value) all.append(all.empty() ? "" : ", ").append(value);
  }
}

}  // namespace miser::net
