#include <gtest/gtest.h>

#include "core/base/words.h"
#include "loop/isolate/test_scenarios.h"

namespace miser::isolate {
namespace {

constexpr int kCauseCount = static_cast<int>(Cause::none) + 1;

std::string described(const Scenario& scenario, const Diagnosis& diagnosis) {
  const World& world = scenario.world;
  std::string text = fmt::format(
      "{} and some {} under {} ({} {} clients, {} strangers, {}probes, prompt noise {:.2f}, output noise {:.2f}):",
      name(scenario.planted), name(scenario.second), scenario.slo.text(), world.streamed ? "streamed" : "whole",
      world.clients, world.strangers > 0 ? "with" : "no", world.probes ? "" : "no ", world.prompt_noise,
      world.output_noise);
  for (const Share& share : diagnosis.shares) text += fmt::format(" {} {:.2f}", name(share.cause), share.share);
  return text;
}

// ISOLATE_SEEDS=FIRST,COUNT tries other scenarios, and ISOLATE_MISTAKES=1 lists the wrong answers.
TEST(Accuracy, NamesThePlantedCauseWithAndWithoutTheServersTimings) {
  const std::vector<std::string> chosen = base::split(base::environment_variable("ISOLATE_SEEDS"), ',');
  const int first = chosen.size() == 2 ? base::parse_number<int>(chosen[0]).value() : 0;
  const int count = chosen.size() == 2 ? base::parse_number<int>(chosen[1]).value() : 300;
  std::array<std::array<int, kCauseCount>, 2> right = {};
  std::string mistakes;
  for (int seed = first; seed < first + count; ++seed) {
    const Scenario scenario = scenario_of(static_cast<uint64_t>(seed));
    for (const bool timings : {false, true}) {
      const Diagnosis diagnosis = diagnose(run_of(scenario, timings), scenario.slo);
      EXPECT_FALSE(diagnosis.evidence.empty()) << seed;
      EXPECT_EQ(diagnosis.actions.empty(), diagnosis.cause == Cause::none) << seed;
      if (diagnosis.cause == scenario.planted) {
        ++right[timings][static_cast<size_t>(scenario.planted)];
      } else {
        mistakes += fmt::format("{} {} {} {}\n", seed, timings ? "timed" : "blind",
                                diagnosis.doubts.empty() ? "sure" : "thin", described(scenario, diagnosis));
      }
    }
  }
  if (!base::environment_variable("ISOLATE_MISTAKES").empty()) fmt::print("{}", mistakes);
  for (const bool timings : {false, true}) {
    int all = 0;
    fmt::print("{} timings:", timings ? "with" : "without");
    for (size_t cause = 0; cause < kCauseCount; ++cause) {
      all += right[timings][cause];
      fmt::print(" {} {},", name(static_cast<Cause>(cause)), right[timings][cause]);
      EXPECT_GE(right[timings][cause], 0.8 * count / kCauseCount) << name(static_cast<Cause>(cause));
    }
    fmt::print(" in all {} of {}\n", all, count);
    EXPECT_GE(all, 0.95 * count) << mistakes;
  }
}

}  // namespace
}  // namespace miser::isolate
