#pragma once

#include <cstdint>
#include <string>

#include "core/base/time.h"
#include "engine/hub/hub.h"

namespace miser::cli {

// Shows downloads on standard error: as a bar on a terminal, and as a line now and then anywhere else.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Valid while this object lives.
  hub::OnProgress callback() {
    return [this](const hub::Progress& progress) { show(progress); };
  }

 private:
  void show(const hub::Progress& progress);

  bool on_terminal_;
  bool bar_drawn_ = false;
  std::string file_;
  int64_t first_done_ = 0;  // bytes that an earlier run left, which do not count towards the speed
  base::TimePoint started_;
  base::TimePoint shown_;
};

}  // namespace miser::cli
