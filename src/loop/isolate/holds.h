#pragma once

#include <span>
#include <vector>

#include "loop/isolate/occupancy.h"

// Recognises what holds requests back without being a lack of capacity. Each of these makes waits grow with the number
// of open requests, as a queue does, but less work would not shorten them.
namespace miser::isolate {

// An answered request's wait for its first chunk.
struct FirstWait {
  const run::Record* record = nullptr;
  double ms = 0;        // the part that nothing accounts for
  double usual = 0;     // what the fitted service time puts there
  double known = 0;     // the model's work that is accounted for
  double prompt = 0;    // tokens
  double reading = 0;   // the time for which its prompt may have kept the others waiting
  double passed = 0;    // by how much a request that was sent later had its first token sooner
  bool whole = false;   // `ms` includes the decode of its reply
  bool closed = false;  // it was sent in a closed loop
};

struct Holds {
  enum class Kind {
    none,
    new_instance,  // a request that finds no idle instance waits for one to start
    freeze,        // for a spell no request is let in, and then all are at once
    pace,          // requests are let in by a clock
  };
  Kind kind = Kind::none;
  std::vector<bool> held;  // by wait
  double ms = 0;           // the usual start of an instance, the longest freeze, or the time between two admissions
  int count = 0;           // of the starts, the freezes, or the evenly spaced admissions
};

// The waits are in the order of their requests. `step` is a decode step's time, or 0.
Holds find_holds(std::span<const FirstWait> waits, const Occupancy& occupancy, double step);

}  // namespace miser::isolate
