#pragma once

#include <string>
#include <vector>

#include "loop/report/table.h"

namespace miser::report {

struct Chapter {
  std::string id;
  std::string title;
  Table table;
  std::vector<std::string> sentences;
};

// How a series of runs came about, as told by whoever made them. It leads their report.
struct Story {
  Cell verdict;
  std::vector<std::string> context;
  std::vector<Chapter> chapters;
};

}  // namespace miser::report
