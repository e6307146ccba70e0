#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include "core/base/result.h"

// Cutting a stream of bytes into lines or events, however it is split. Nothing is decoded, so a character that spans
// two pieces comes out whole. After an error, feed no more.
namespace miser::net {

inline constexpr size_t kMaxEventBytes = size_t{64} << 20;  // also of a line

// Lines end in LF, CR or CRLF. A leading byte-order mark is dropped. It frames NDJSON.
class LineFramer {
 public:
  using OnLine = std::function<void(std::string_view line)>;

  explicit LineFramer(size_t max_bytes = kMaxEventBytes) : max_bytes_(max_bytes) {}

  Status feed(std::string_view bytes, const OnLine& on_line);
  void finish(const OnLine& on_line);  // gives a last line that has no ending

 private:
  void emit(std::string_view line, const OnLine& on_line);

  size_t max_bytes_;
  std::string partial_;
  bool after_cr_ = false;
  bool first_ = true;
};

// Server-sent events. One without data is dropped; ids and retry times are read past, since nothing reconnects.
class SseFramer {
 public:
  using OnEvent = std::function<void(std::string_view type, std::string_view data)>;  // the type is empty by default

  explicit SseFramer(size_t max_bytes = kMaxEventBytes) : lines_(max_bytes), max_bytes_(max_bytes) {}

  Status feed(std::string_view bytes, const OnEvent& on_event);
  // Gives a last event that no blank line followed. The standard drops it, since it may be cut short.
  void finish(const OnEvent& on_event);

 private:
  void take_line(std::string_view line, const OnEvent& on_event);

  LineFramer lines_;
  size_t max_bytes_;
  std::string type_;
  std::string data_;  // each line with an LF
  bool too_large_ = false;
};

}  // namespace miser::net
