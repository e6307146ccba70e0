#include "core/base/log.h"

#include <cstdio>
#include <string>

namespace miser::base {

void log_line(std::string_view line) {
  std::string out = "miser: ";
  for (const char c : line) {
    const auto byte = static_cast<unsigned char>(c);
    out += byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  out += '\n';
  std::fwrite(out.data(), 1, out.size(), stderr);
}

}  // namespace miser::base
