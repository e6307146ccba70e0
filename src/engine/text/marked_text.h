#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace miser::text {

// A rendered prompt that knows which bytes the template wrote. Only those can spell a control token.
struct MarkedText {
  struct Range {
    size_t begin = 0;
    size_t end = 0;
  };

  std::string text;
  std::vector<Range> from_template;  // in order; none is empty and no two touch
};

}  // namespace miser::text
