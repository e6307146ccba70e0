#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/base/json.h"
#include "core/base/lru.h"
#include "core/base/time.h"

namespace miser::policy {

// SHA-256, since a client that could forge a collision would read what is not its own.
using Digest = std::array<unsigned char, 32>;

struct DigestHash {
  size_t operator()(const Digest& digest) const {
    size_t start = 0;
    std::memcpy(&start, digest.data(), sizeof(start));
    return start;
  }
};

template <class Value>
using Lru = base::Lru<Digest, Value, DigestHash>;

// Digests a series of values. Every length is written out, so no two series of the same types give the same bytes.
class Digester {
 public:
  template <class... Values>
  Digester& add(const Values&... values) {
    (write(values), ...);
    return *this;
  }

  Digest finish() const;

 private:
  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  void write(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  template <class T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }

  template <class T>
  void write(const std::vector<T>& values) {
    write(values.size());
    for (const T& value : values) write(value);
  }

  void write(base::Duration time) { write(time.count()); }
  void write(const Digest& digest) { bytes_.append(digest.begin(), digest.end()); }
  void write(const std::string& text);
  void write(const Json& value);  // the order of an object's members counts

  std::string bytes_;
};

}  // namespace miser::policy
