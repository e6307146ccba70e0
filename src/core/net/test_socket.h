#pragma once

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "core/base/check.h"
#include "core/base/time.h"
#include "core/base/words.h"

// For tests only: a blocking HTTP client that sends exactly the bytes it is given, to a port on loopback.
namespace miser::net::testing {

inline constexpr std::chrono::seconds kPatience{20};

template <class Condition>
bool eventually(Condition condition) {
  const base::TimePoint deadline = base::Clock::now() + kPatience;
  while (!condition()) {
    if (base::Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

struct Answer {
  int status = 0;                              // 0 if the connection ended first
  std::map<std::string, std::string> headers;  // names in lower case
  std::string body;
};

class Socket {
 public:
  explicit Socket(int port, bool ipv6 = false) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    MISER_CHECK(getaddrinfo(ipv6 ? "::1" : "127.0.0.1", std::to_string(port).c_str(), &hints, &found) == 0);
    const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owned(found, freeaddrinfo);
    descriptor_ = socket(found->ai_family, SOCK_STREAM, 0);
    MISER_CHECK(descriptor_ >= 0);
    const timeval timeout{.tv_sec = kPatience.count()};
    setsockopt(descriptor_, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    MISER_CHECK(connect(descriptor_, found->ai_addr, found->ai_addrlen) == 0);
  }
  Socket(const Socket&) = delete;
  ~Socket() { close(); }

  int descriptor() const { return descriptor_; }
  void close() {
    if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
  }

  bool send(std::string_view bytes) const {
    return ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  // Nothing has come, so far.
  bool silent() const {
    char byte = 0;
    return input_.empty() && recv(descriptor_, &byte, 1, MSG_PEEK | MSG_DONTWAIT) < 0;
  }

  // Waits for the server to close, with nothing more to read.
  bool ends() const {
    char byte = 0;
    return input_.empty() && recv(descriptor_, &byte, 1, MSG_PEEK) == 0;
  }

  Answer head() {
    Answer answer;
    const std::string first = line();
    if (!first.starts_with("HTTP/1.1 ")) return answer;
    answer.status = std::stoi(first.substr(first.find(' ')));
    for (std::string header = line(); !header.empty(); header = line()) {
      const size_t colon = header.find(':');
      answer.headers[base::lower_case(header.substr(0, colon))] = header.substr(colon + 2);
    }
    return answer;
  }

  // Empty at the end of the body.
  std::string chunk() {
    std::string bytes = take(std::stoul(line(), nullptr, 16));
    MISER_CHECK(line().empty());
    return bytes;
  }

  Answer answer() {
    Answer answer = head();
    if (answer.headers.contains("transfer-encoding")) {
      for (std::string bytes = chunk(); !bytes.empty(); bytes = chunk()) answer.body += bytes;
    } else if (answer.status != 204) {
      const auto length = answer.headers.find("content-length");
      answer.body = take(length == answer.headers.end() ? std::string::npos : std::stoul(length->second));
    }
    return answer;
  }

  Answer ask(std::string_view request) { return send(request) ? answer() : Answer{}; }

 private:
  bool receive() {
    std::array<char, 16384> bytes{};
    const ssize_t size = recv(descriptor_, bytes.data(), bytes.size(), 0);
    if (size > 0) input_.append(bytes.data(), size);
    return size > 0;
  }

  std::string take(size_t size) {
    while (input_.size() < size && receive()) {
    }
    std::string bytes = input_.substr(0, size);
    input_.erase(0, size);
    return bytes;
  }

  std::string line() {
    while (input_.find("\r\n") == std::string::npos && receive()) {
    }
    std::string text = take(input_.find("\r\n"));
    take(2);
    return text;
  }

  int descriptor_ = -1;
  std::string input_;
};

// `headers` are whole lines.
inline std::string get(const std::string& path, const std::string& headers = "") {
  return "GET " + path + " HTTP/1.1\r\nHost: localhost\r\n" + headers + "\r\n";
}

inline std::string post(const std::string& path, const std::string& body, const std::string& headers = "") {
  return "POST " + path + " HTTP/1.1\r\nHost: localhost\r\nContent-Length: " + std::to_string(body.size()) + "\r\n" +
         headers + "\r\n" + body;
}

}  // namespace miser::net::testing
