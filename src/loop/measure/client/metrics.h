#pragma once

#include <string_view>

#include "core/run/run.h"

namespace miser::measure {

// The figures of a Prometheus page that have a common name; see run::MetricsSample. Series that differ only in their
// labels are added up, except that the fullest cache stands for all.
run::MetricsSample read_metrics(std::string_view page);

}  // namespace miser::measure
