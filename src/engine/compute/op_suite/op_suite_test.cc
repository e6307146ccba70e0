#include "engine/compute/op_suite/op_suite.h"

#include "engine/compute/test_support.h"

namespace miser::compute {
namespace {

using OpSuite = OpTest;

TEST_P(OpSuite, Passes) {
  const Result<int> cases = run_op_suite(*tested());
  ASSERT_TRUE(cases.ok()) << cases.error().message;
  EXPECT_GT(*cases, 100);
}

MISER_FOR_EACH_SUBJECT(OpSuite);

}  // namespace
}  // namespace miser::compute
