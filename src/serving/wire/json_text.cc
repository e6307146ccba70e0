#include "serving/wire/json_text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <iterator>

namespace miser::wire {

bool is_utf8(std::string_view bytes) {
  // With no buffer to fill, this only counts the characters.
  return utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()),
                            static_cast<utf8proc_ssize_t>(bytes.size()), nullptr, 0, utf8proc_option_t{}) >= 0;
}

void append_logprob(std::string& out, float logprob) {
  constexpr float kFloor = -9999;
  // An upstream may state any number.
  fmt::format_to(std::back_inserter(out), "{}", logprob > kFloor ? std::min(logprob, -kFloor) : kFloor);
}

}  // namespace miser::wire
