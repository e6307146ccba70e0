#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "core/run/run.h"
#include "core/run/statistics.h"
#include "core/run/timing.h"

// Where a request's time went.
namespace miser::run {

// In the order in which a request meets them.
enum class Segment {
  client,       // the load generator's own lag
  network,      // connection set-up, one round trip, and time for which something held the stream back
  application,  // Server-Timing stages, and any other time before the model that is not waiting for it
  unknown,      // time before the first chunk that neither the prompt nor the load explains
  load,         // getting the model ready, where the server states it
  queue,
  prefill,
  decode,  // to the end of the reply
};
inline constexpr std::array kSegments = {Segment::client, Segment::network, Segment::application, Segment::unknown,
                                         Segment::load,   Segment::queue,   Segment::prefill,     Segment::decode};
std::string_view name(Segment segment);

// From the most direct to the least.
enum class Source {
  client,    // timed by the client
  server,    // stated for this request
  metrics,   // the mean is that of /metrics; its spread over the requests is inferred
  inferred,  // from the client's times alone
};
std::string_view name(Source source);

// The segments are never negative, and add up to the request's total. Without `decode`, but with `early_decode`, they
// add up to its time to first token. A segment of which nothing is known is empty.
struct SegmentTimes {
  std::array<Ms, kSegments.size()> ms;
  std::array<Source, kSegments.size()> sources = {};
  double early_decode = 0;  // of decode, before the first chunk: hidden reasoning, or a reply that is not streamed
  double held = 0;          // of network: tokens were generated but not passed on, as by a proxy that buffers
  int others = 0;           // the run's other requests that were open when this one was sent
  bool impossible = false;  // the server stated more time than the client saw, so its times were scaled to fit

  Ms operator[](Segment segment) const { return ms[static_cast<size_t>(segment)]; }
  Source source(Segment segment) const { return sources[static_cast<size_t>(segment)]; }
};

// Whether a Server-Timing stage is the application's own, and not the model's time or the whole.
bool is_own(const Stage& stage);

// The time that a request's own stages took together: their sum, unless that is more than there was time for.
struct OwnStages {
  Ms ms;
  bool overlap = false;
};
OwnStages own_stages(const Record& record);

// Whether a delay that no length explains may still be the model's. An application that gives no token counts, or names
// its stages but not the model's time, may add any amount of text to the prompt.
bool may_hide_prefill(const Record& record);

// Splits each request's time into segments. What the server does not report is inferred from the whole run, which must
// outlive this. Unreported time counts as `application` up to what requests that ran alone also had. Beyond that it is
// `queue` if it grows with the load, and else `unknown`.
class Splitter {
 public:
  explicit Splitter(const Run& run);

  // `record` is one of the run's. Only `client` is set if it has no chunk.
  SegmentTimes split(const Record& record) const;

  // The median round trip to the idle server.
  Ms round_trip() const { return round_trip_; }

 private:
  // What makes the inferred times of a phase agree with the means of /metrics.
  struct Correction {
    std::optional<double> prefill_factor;
    Ms not_queue;  // of the time that is left after prefill
  };

  // A request's split, as far as it is known.
  struct Partial {
    SegmentTimes split;
    double left = 0;  // before the first chunk, and in no segment yet

    double take(Segment segment, double ms, Source source);
  };

  Partial known_part(const Record& record) const;
  void take_decode(const Record& record, Partial& partial) const;
  double expected_prefill(const Record& record) const;
  Records basis() const;
  void learn_per_token(const Records& basis);
  void learn_envelope(const Records& basis);
  void learn_overhead(const Records& basis);
  void learn_whether_it_queues();
  Correction calibrate(const Records& phase) const;
  int others(const Record& record) const;

  const Run& run_;
  std::vector<double> sends_;  // the sorted send times of all requests; `endings_` is the same for ends
  std::vector<double> endings_;
  Ms round_trip_;
  // The time from reaching the server to the first token, when nothing waits, against prefill_tokens().
  std::optional<Line> envelope_;
  double overhead_ = 0;                  // before the model, even when nothing waits
  bool queues_ = false;                  // the time beyond the envelope grows with the load
  Ms per_token_;                         // of decode, where replies are not streamed
  std::vector<Correction> corrections_;  // by phase
};

}  // namespace miser::run
