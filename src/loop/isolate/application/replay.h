#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "loop/isolate/application/application.h"
#include "loop/isolate/application/subject.h"

// Predicts a limit's figure after a change, by replaying the traces with other durations.
namespace miser::isolate::application {

// A change to an application, and its effect on each node.
struct Proposal {
  std::string lever;
  std::string advice;
  AssumedChange change;
  double merit = 1;  // its gain counts this many times in the ranking

  std::unordered_map<size_t, Parts> parts;      // of the nodes that it changes, by their index in Requests::nodes
  std::unordered_map<size_t, int> starts_with;  // likewise: the sibling that each now starts together with
  bool streams = false;                         // replies reach the user as they are made
  bool unbuffered = false;                      // and nothing outside the application holds them back

  bool rearranges = false;        // it makes fewer calls, or makes them together, and leaves each as it is
  double error = 0.05;            // of the gain, as a share of it, nine times in ten
  bool may_gain_nothing = false;  // it rests on something that the traces do not show
};

class Replayer {
 public:
  explicit Replayer(const Subject& subject);  // which has to have a limit

  Prediction predict(const Proposal& proposal) const;

 private:
  // The sampled requests' values, in order of their start.
  std::vector<double> replay(const Proposal& proposal, const std::vector<Parts>& parts) const;
  bool requeue(std::vector<Parts>& parts) const;

  const Subject& subject_;
  std::vector<const Request*> sample_;
  bool closed_loop_ = false;
};

}  // namespace miser::isolate::application
