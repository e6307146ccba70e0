#include "cli/measure_plan.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace miser::cli {
namespace {

TEST(MeasureTarget, TheOpenAiKeyOfTheEnvironmentGoesOnlyToOpenAi) {
  setenv("OPENAI_API_KEY", "sk-mine", 1);
  unsetenv("MISER_API_KEY");
  const base::Settings settings = *base::Settings::resolve(endpoint_settings(), {}, "");
  EXPECT_EQ(target_from("https://api.openai.com/v1", settings)->key, "sk-mine");
  for (const char* url :
       {"http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://api.openai.com:8443",
        "https://api.openai.com@example.com", "http://127.0.0.1:8080"}) {
    EXPECT_EQ(target_from(url, settings)->key, "") << url;
  }
}

}  // namespace
}  // namespace miser::cli
