#pragma once

#include <span>
#include <vector>

#include "core/run/statistics.h"

// Tests of whether two runs differ, for values that are correlated with their neighbours. All p-values are two-sided.
namespace miser::reassess {

// With fewer requests in a run, nothing is significant.
inline constexpr size_t kFewestRequests = 5;

// One figure's values in two runs, of which `higher` looks the higher.
struct Contrast {
  const run::Sample& lower;
  const run::Sample& higher;
  bool paired = false;  // group i of each is the same request
  // The values of `higher` are lowered by this share and this amount before the test, so that a slight drift, which
  // enough requests would always prove, proves nothing.
  double share_allowed = 0;
  double amount_allowed = 0;
};

double mean_p_value(const Contrast& contrast);
double percentile_p_value(const Contrast& contrast, double p);

// Whether far more of `higher` lies above the p-th percentile of `lower`. Unlike percentile_p_value(), it draws on all
// the slow requests, and takes a long spell of them for a change if `lower` has no spells.
double spread_p_value(const Contrast& contrast, double p);

// For values of 0 and 1. Unlike mean_p_value(), it takes one long burst of ones for a change.
double rate_p_value(const Contrast& contrast);

// Rare, independent events among some requests.
struct Events {
  size_t count = 0;
  size_t requests = 0;
};

// The exact test of whether `higher` has more of them for its requests.
double events_p_value(Events lower, Events higher);

// Of a normal deviate.
double normal_p_value(double z);

}  // namespace miser::reassess
