#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/net/exchange.h"
#include "core/net/http_server.h"

namespace miser::net {

// Turns a connection's bytes into one request, however they are split.
class RequestReader {
 public:
  explicit RequestReader(size_t max_body_bytes);
  ~RequestReader();

  // Removes what it used from the front of `input`; offer the rest again, with more. True once the request is whole,
  // or has a fault.
  bool read(std::string_view& input);
  void fail(int status, std::string message);

  bool has_head() const { return has_head_; }
  // True once, if the client holds its body back until it gets a 100.
  bool take_expectation() { return std::exchange(expects_continue_, false); }
  const Framing& framing() const { return framing_; }
  IncomingRequest take();

 private:
  struct Parser;

  bool feed(std::string_view& input);
  void copy_head();
  void check_head();

  std::unique_ptr<Parser> parser_;
  size_t max_body_bytes_;
  size_t head_bytes_ = 0;
  IncomingRequest request_;
  Framing framing_;
  bool has_head_ = false;
  bool expects_continue_ = false;
};

}  // namespace miser::net
