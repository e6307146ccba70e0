#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "core/base/file.h"
#include "core/base/time.h"
#include "loop/traces/assemble.h"

namespace miser::watch {

inline constexpr std::chrono::seconds kLateness{6};  // of a span; OpenTelemetry's SDKs export every 5 s
inline constexpr size_t kMostTraces = 100'000;

enum class Encoding { protobuf, json };

// The latest traces, in bounded memory, and the file that gets all of them. For any thread.
class Window {
 public:
  struct Options {
    size_t most_traces = 0;
    size_t most_bytes = size_t{128} << 20;
    std::string path;  // empty for no file
    bool keep_text = false;
  };

  static Result<std::unique_ptr<Window>> open(const Options& options);

  // Takes an ExportTraceServiceRequest. Returns the number of its spans that lack ids or times.
  Result<int64_t> add(std::string_view body, Encoding encoding, base::TimePoint now);

  int64_t spans_received() const;

  // Leaves out the traces that have no root span and have grown since `quiet_since`, since more is on its way.
  traces::TraceSet snapshot(base::TimePoint quiet_since = base::TimePoint::max()) const;

  // Puts the file in its place, unless no span has come. No call of add() may follow.
  Status save();

 private:
  explicit Window(Options options) : options_(std::move(options)) {}
  void keep(traces::SpanRecord&& record, base::TimePoint now);
  void flush();

  const Options options_;
  mutable std::mutex mutex_;
  traces::SpanGroups groups_;
  int64_t spans_ = 0;
  int64_t unusable_ = 0;
  int64_t dropped_ = 0;  // traces
  std::unique_ptr<base::NewFile> file_;
  std::string unwritten_;
  int64_t written_ = 0;
  Status saving_;
};

}  // namespace miser::watch
