#pragma once

#include <array>
#include <initializer_list>
#include <numeric>

#include "loop/isolate/diagnosis.h"

namespace miser::isolate {

// What a stretch of a request's time was spent on. Finer than a cause, because each has its own remedy.
enum class Item {
  lag,         // of the sender
  set_up,      // DNS, TCP and TLS
  round_trip,  // of a request that needs no model
  buffering,   // tokens were written, but held on the way
  stages,      // that the application names in Server-Timing
  unnamed,     // a delay that every request has, whatever its size and the load
  cold,
  behind_prompts,    // waiting while others of the run had their prompts read
  behind_replies,    // waiting while they held the slots
  behind_strangers,  // waiting with none of them there
  reading,           // its own prompt
  thinking,          // writing reasoning
  writing,
  stall,  // a gap's time beyond an ordinary step
};
inline constexpr size_t kItems = static_cast<size_t>(Item::stall) + 1;

constexpr Cause cause_of(Item item) {
  using enum Cause;
  constexpr std::array<Cause, kItems> kCauses = {client,      network,    network, network, application,
                                                 application, cold_start, queue,   queue,   queue,
                                                 prefill,     decode,     decode,  batching};
  return kCauses[static_cast<size_t>(item)];
}

// A number for each item: milliseconds, unless said otherwise.
struct Parts {
  std::array<double, kItems> values = {};

  double& operator[](Item item) { return values[static_cast<size_t>(item)]; }
  double operator[](Item item) const { return values[static_cast<size_t>(item)]; }
  double total() const { return std::accumulate(values.begin(), values.end(), 0.0); }

  double of(Cause cause) const {
    double sum = 0;
    for (size_t i = 0; i < kItems; ++i) sum += cause_of(static_cast<Item>(i)) == cause ? values[i] : 0;
    return sum;
  }
  void add(const Parts& other, double factor = 1) {
    for (size_t i = 0; i < kItems; ++i) values[i] += factor * other.values[i];
  }
  void move(Item from, Item to) {
    (*this)[to] += (*this)[from];
    (*this)[from] = 0;
  }
};

}  // namespace miser::isolate
