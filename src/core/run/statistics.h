#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

// Percentiles and lines. `p` runs from 0 to 100 throughout.
namespace miser::run {

// Interpolates between ranks, as numpy does by default. Nothing if there are no values.
std::optional<double> percentile(std::vector<double> values, double p);
std::optional<double> median(std::vector<double> values);
std::optional<double> mean(std::span<const double> values);

// Of values in ascending order, at least one.
double percentile_of_sorted(std::span<const double> sorted, double p);

// The fewest independent values that can bound a percentile on both sides with 95% confidence: 72 for p95.
size_t values_needed(double p);
// The same for the upper side alone, which differs only below the median. `p` is above 0 and below 100.
size_t values_to_bound_above(double p);

// Whether so many of `count` independent values are over a limit that the percentile's 95% interval lies above it.
bool is_clearly_over(size_t over, size_t count, double p);

// Values in the order of their requests. A request's values, such as its gaps, form one group.
class Sample {
 public:
  void add(std::optional<double> value);  // a group of one; ignores an empty value
  void add_group(std::span<const double> values);

  bool empty() const { return values_.empty(); }
  const std::vector<double>& values() const { return values_; }
  size_t groups() const { return ends_.size(); }
  std::span<const double> groups(size_t begin, size_t end) const;  // the values of these groups

 private:
  std::vector<double> values_;
  std::vector<size_t> ends_;
};

// A percentile and its 95% interval, which assumes no distribution and is widened where the values of one request, or
// of neighbouring requests, move together. A side that the sample is too small to bound is empty.
struct Estimate {
  double value = 0;
  std::optional<double> low;
  std::optional<double> high;
};
std::optional<Estimate> estimate(const Sample& sample, double p);

struct Distribution {
  size_t count = 0;
  double min = 0;
  double mean = 0;
  double max = 0;
  Estimate p50;
  Estimate p95;
  Estimate p99;
};
std::optional<Distribution> describe(const Sample& sample);

struct Point {
  double x = 0;
  double y = 0;
};

struct Line {
  double intercept = 0;
  double slope = 0;

  double at(double x) const { return intercept + slope * x; }
};

// The line with p% of the points below it (quantile regression): 50 is a fit that outliers do not move, and 0 is the
// lower envelope. It is flat if x does not vary. Nothing without points.
std::optional<Line> fit_line(std::span<const Point> points, double p = 50);

// Tests whether y rises with the rank of x, within each of several groups. The y are used as they are, but for the
// outermost 2.5% at each end, so that a slight trend does not show through a large scatter.
class Trend {
 public:
  static constexpr double kBeyondChance = 2.5;  // of z(); chance alone reaches it about once in a hundred times

  void add(std::span<const Point> group);

  // In standard errors of a random pairing; 0 if x or y never varies.
  double z() const;

 private:
  double sum_ = 0;
  double variance_ = 0;
};

// Holm's correction, in place: the chance that any p-value of an unchanged figure falls below x is then at most x.
void correct_for_count(std::span<double* const> p_values);

}  // namespace miser::run
