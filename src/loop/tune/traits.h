#pragma once

#include <string>
#include <vector>

#include "loop/measure/client/target.h"
#include "loop/measure/workload/workload.h"
#include "loop/tune/config.h"

namespace miser::tune {

// What there is in a workload, and among the given models, for a lever to take hold of.
struct Traits {
  struct Model {
    std::string operand;  // under the first model's name
    double time = 1;      // of a token, over the first model's
    bool may_draft = false;
  };

  int documents = 0;      // the most that one request has in one place
  std::string delimiter;  // between them, if the config lacks one and they have no tags
  bool history = false;
  bool priorities = false;
  bool repeats = false;   // of whole requests
  std::string openings;   // instructions that many requests begin with, as the text of a file for `warm`
  std::string warm_file;  // where that is
  int context = 0;
  std::vector<std::string> small_upstreams;  // of a gateway's pool "small"
  std::vector<Model> models;                 // the slowest first
};

// Of the first requests. Sets the members down to `openings`.
Result<Traits> traits_of(const measure::Workload& workload, const measure::Target& target, int64_t requests,
                         const Config& config);

}  // namespace miser::tune
