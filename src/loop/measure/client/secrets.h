#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "loop/measure/client/target.h"

namespace miser::measure {

inline constexpr size_t kMaxQuotedBytes = 300;

// A target's key and header values, and its URL's user, password and query, which a server may echo.
class Secrets {
 public:
  explicit Secrets(const Target& target);

  // A server's words made fit to store: one short line, with *** for each secret and for each run of eight or more of a
  // secret's bytes, since an echo may be cut short or escaped. A shorter secret is hidden where it is a whole word.
  std::string quote(std::string_view text) const;

 private:
  void add(std::string_view secret);

  std::vector<std::string> secrets_;
};

}  // namespace miser::measure
