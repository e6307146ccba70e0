#pragma once

#include "core/base/json.h"
#include "loop/report/page.h"

namespace miser::report {

// Every word and number on the page that depends on the runs, in the shapes that page/page.js lays out.
Json page_data(const Report& report);

}  // namespace miser::report
