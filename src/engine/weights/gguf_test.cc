#include "engine/weights/gguf.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>

namespace miser::weights {
namespace {

template <class... Numbers>
std::string pack(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}

std::string text(const std::string& value) { return pack(uint64_t{value.size()}) + value; }

// Seven keys, and one tensor of type q2_k.
Result<GgufFile> open_sample() {
  constexpr uint32_t kArray = 9;
  const std::string content = "GGUF" + pack(3U, uint64_t{1}, uint64_t{7}) +                              //
                              text("int8") + pack(1U, int8_t{-3}) +                                      //
                              text("uint32") + pack(4U, 0xffffffffU) +                                   //
                              text("bool") + pack(7U, true) +                                            //
                              text("double") + pack(12U, 0.25) +                                         //
                              text("int16s") + pack(kArray, 3U, uint64_t{2}, int16_t{-1}, int16_t{9}) +  //
                              text("floats") + pack(kArray, 6U, uint64_t{1}, 1.5F) +                     //
                              text("texts") + pack(kArray, 8U, uint64_t{2}) + text("") + text("ab") +    //
                              text("weight") + pack(1U, uint64_t{256}, 10U, uint64_t{0});
  const std::string path = testing::TempDir() + "sample" + std::to_string(getpid()) + ".gguf";
  MISER_TRY(base::write_file(path, content));
  auto file = GgufFile::open(path);
  std::remove(path.c_str());
  return file;
}

TEST(GgufMetadata, WidensEachValue) {
  const GgufFile file = *open_sample();
  const GgufMetadata& metadata = file.metadata();
  EXPECT_EQ(*metadata.integer("int8"), -3);
  EXPECT_EQ(*metadata.integer("uint32"), 0xffffffff);
  EXPECT_TRUE(*metadata.flag("bool"));
  EXPECT_EQ(*metadata.number("double"), 0.25);
  EXPECT_EQ(*metadata.number("int8"), -3);
  EXPECT_EQ(*metadata.integers("int16s"), (std::vector<int64_t>{-1, 9}));
  EXPECT_EQ(*metadata.numbers("floats"), std::vector<float>{1.5F});
  EXPECT_EQ(*metadata.texts("texts"), (std::vector<std::string_view>{"", "ab"}));
}

TEST(GgufMetadata, NamesAKeyThatIsAbsentOrOfAnotherType) {
  const GgufFile file = *open_sample();
  const GgufMetadata& metadata = file.metadata();
  EXPECT_EQ(metadata.text("other").error().message, "the GGUF key other is missing");
  EXPECT_EQ(metadata.texts("int16s").error().message,
            "the GGUF key int16s must be an array of strings, not an array of int16");
  EXPECT_FALSE(metadata.integer("int16s").ok());
  EXPECT_FALSE(metadata.integer("double").ok());
  EXPECT_FALSE(metadata.integers("floats").ok());
  EXPECT_FALSE(metadata.numbers("texts").ok());
}

TEST(GgufFile, RefusesATensorTypeOnlyWhenTensorsAreAskedFor) {
  const auto file = open_sample();
  ASSERT_TRUE(file.ok());
  EXPECT_NE(file->tensors().error().message.find("unsupported type q2_k"), std::string::npos);
}

}  // namespace
}  // namespace miser::weights
