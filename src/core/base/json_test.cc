#include "core/base/json.h"

#include <gtest/gtest.h>

namespace miser::base {
namespace {

TEST(Json, KeepsOrderAndTheLastOfEqualKeys) {
  EXPECT_EQ(to_text(*parse_json("\xEF\xBB\xBF{\"b\": [1, {\"x\": null}, []], \"a\": 1, \"c\": 2.5, \"a\": {}}\r\n")),
            R"({"b":[1,{"x":null},[]],"a":{},"c":2.5})");
}

TEST(Json, NamesThePlaceOfAnError) {
  EXPECT_NE(parse_json("{\n\"a\": tru}").error().message.find("line 2"), std::string::npos);
  EXPECT_FALSE(parse_json("\"\xff\"").ok());
  EXPECT_FALSE(parse_json("").ok());
}

TEST(Json, LimitsDepth) {
  EXPECT_TRUE(parse_json(std::string(kMaxJsonDepth, '[') + std::string(kMaxJsonDepth, ']')).ok());
  EXPECT_NE(parse_json(std::string(100'000, '[')).error().message.find("128 levels"), std::string::npos);
}

TEST(Json, NullCountsAsAbsent) {
  const Json object = *parse_json(R"({"a": null, "b": 0})");
  EXPECT_EQ(member(object, "a"), nullptr);
  EXPECT_EQ(*member(object, "b"), 0);
}

}  // namespace
}  // namespace miser::base
