#include "core/base/settings.h"

#include <gtest/gtest.h>

#include <unistd.h>
#include "core/base/words.h"

#include <array>
#include <cstdio>
#include <cstdlib>

#include "core/base/file.h"

namespace miser::base {
namespace {

using Kind = Setting::Kind;
using Words = std::vector<std::string>;

constexpr Setting kPort{.name = "port", .kind = Kind::integer, .preset = "8080", .max = 65535};
constexpr Setting kMemory{.name = "kv-memory", .kind = Kind::bytes, .min = 1024};
constexpr Setting kShare{.name = "share", .kind = Kind::number, .preset = "0.5", .max = 1};
constexpr Setting kKv{.name = "kv", .kind = Kind::choice, .preset = "f16", .choices = "f16|q8"};
constexpr Setting kWarm{.name = "warm", .kind = Kind::toggle, .preset = "true"};
constexpr Setting kPeers{.name = "peers", .kind = Kind::list};
constexpr Setting kRounds{.name = "rounds", .kind = Kind::integer};
constexpr std::array kDeclared = {&kPort, &kMemory, &kShare, &kKv, &kWarm, &kPeers};
constexpr std::array kOthers = {&kRounds};

class SettingsTest : public testing::Test {
 protected:
  void SetUp() override { TearDown(); }
  void TearDown() override {
    for (const Setting* setting : kDeclared) unsetenv(setting->variable().c_str());
    std::remove(path_.c_str());
  }

  Result<Settings> resolve(const Settings::Given& flags, std::string_view yaml = "") {
    EXPECT_TRUE(write_file(path_, yaml).ok());
    return Settings::resolve(kDeclared, flags, path_, kOthers);
  }

  // With "FILE" for the config file's path.
  std::string complaint(const Settings::Given& flags, std::string_view yaml = "") {
    const auto settings = resolve(flags, yaml);
    if (settings.ok()) return "accepted";
    EXPECT_EQ(settings.error().kind, ErrorKind::usage);
    std::string message = settings.error().message;
    for (size_t at = 0; (at = message.find(path_)) != std::string::npos;) message.replace(at, path_.size(), "FILE");
    return message;
  }

 private:
  std::string path_ = fmt::format("{}settings-{}.yaml", testing::TempDir(), getpid());
};

TEST_F(SettingsTest, FlagBeatsVariableBeatsFileBeatsDefault) {
  EXPECT_EQ(resolve({})->integer(kPort), 8080);
  EXPECT_EQ(resolve({}, "port: 1")->integer(kPort), 1);
  setenv("MISER_PORT", "2", 1);
  EXPECT_EQ(resolve({}, "port: 1")->integer(kPort), 2);
  EXPECT_EQ(resolve({{"port", {"4", "3"}}}, "port: 1")->integer(kPort), 3);
}

TEST_F(SettingsTest, ReadsEveryKind) {
  const auto settings = resolve({}, "kv-memory: 1.5 GiB\nshare: 1e-1\nkv: Q8\nwarm: No\npeers: [a, 'b, c']\n");
  ASSERT_TRUE(settings.ok());
  EXPECT_EQ(settings->integer(kMemory), 1610612736);
  EXPECT_EQ(settings->number(kShare), 0.1);
  EXPECT_EQ(settings->text(kKv), "q8");
  EXPECT_FALSE(settings->toggle(kWarm));
  EXPECT_EQ(settings->list(kPeers), (Words{"a", "b, c"}));
  EXPECT_FALSE(resolve({})->has(kMemory));
  EXPECT_EQ(resolve({}, "peers: a")->list(kPeers), Words{"a"});
  setenv("MISER_PEERS", "x, y", 1);
  EXPECT_EQ(resolve({})->list(kPeers), (Words{"x", "y"}));
}

TEST_F(SettingsTest, SizesKeepDecimalAndBinaryUnitsApart) {
  EXPECT_EQ(resolve({{"kv-memory", {"500MB"}}})->integer(kMemory), 500'000'000);
  EXPECT_EQ(resolve({{"kv-memory", {"4Gi"}}})->integer(kMemory), int64_t{4} << 30);
  EXPECT_EQ(resolve({{"kv-memory", {"4096"}}})->integer(kMemory), 4096);
  for (const char* size : {"4G", "4", "-1GB", "GB", "2000.5", "1,5GB", "99999999TiB"}) {
    EXPECT_EQ(complaint({{"kv-memory", {size}}}),
              fmt::format("--kv-memory must be a size such as 4GiB or 500MB, from 1 KiB up, not \"{}\"", size));
  }
}

TEST_F(SettingsTest, AWrongValueNamesItsSourceAndWhatIsAllowed) {
  EXPECT_EQ(complaint({{"port", {"65536"}}}), "--port must be a whole number from 0 to 65535, not \"65536\"");
  EXPECT_EQ(complaint({{"share", {"nan"}}}), "--share must be a number from 0 to 1, not \"nan\"");
  EXPECT_EQ(complaint({{"kv", {"q8"}}}, "\nkv: q4"), "FILE:2: kv must be one of f16, q8, not \"q4\"");
  setenv("MISER_WARM", "maybe", 1);
  EXPECT_EQ(complaint({}), "MISER_WARM must be true or false, not \"maybe\"");
}

TEST_F(SettingsTest, PassesOverEmptyVariablesAndKubernetesServiceLinks) {
  for (const char* value : {"", "tcp://10.0.0.7:80"}) {
    setenv("MISER_PORT", value, 1);
    EXPECT_EQ(resolve({}, "port: 9")->integer(kPort), 9);
  }
}

TEST_F(SettingsTest, RejectsUnknownAndRepeatedKeysButNotThoseOfOtherCommands) {
  EXPECT_EQ(complaint({}, "kv: q8\nprot: 1"), "FILE:2: unknown key \"prot\"; did you mean port?");
  EXPECT_EQ(complaint({}, "colour: 1"), "FILE:1: unknown key \"colour\"; `miser settings` lists them all");
  EXPECT_EQ(complaint({}, "kv_memory: 1GB\n\nkv-memory: 2GB"),
            "FILE:3: kv-memory is already set at FILE:1; remove one of them");
  EXPECT_EQ(complaint({}, "rounds: 3"), "accepted");
}

TEST_F(SettingsTest, RejectsFilesOfAnotherShape) {
  EXPECT_EQ(complaint({}, "port: [1, 2]"), "FILE:1: port takes one value, not a list");
  EXPECT_EQ(complaint({}, "port:"), "FILE:1: port has no value");
  EXPECT_EQ(complaint({}, "serve:\n  port: 1"), "FILE:1: serve has keys under it, but settings are not nested");
  EXPECT_EQ(complaint({}, "port=1"), "FILE:1: expected lines of the form \"key: value\"");
  EXPECT_EQ(complaint({}, "port: 1\n---\nkv: q8"), "FILE:3: a second YAML document starts here; only one is read");
  EXPECT_EQ(complaint({}, ","), "FILE: not valid YAML");
  for (const std::string& yaml : Words{"peers: [a", "peers: " + std::string(5000, '[')}) {
    EXPECT_NE(complaint({}, yaml).find("not valid YAML"), std::string::npos);
  }
}

TEST_F(SettingsTest, ReadsFilesAsEditorsSaveThem) {
  EXPECT_EQ(resolve({}, "\xEF\xBB\xBFport: 7\r\nkv: q8 # small\r\n")->integer(kPort), 7);
  EXPECT_EQ(resolve({}, "---\nport: 7\n---\n")->integer(kPort), 7);
  EXPECT_EQ(resolve({}, "# nothing yet\n")->integer(kPort), 8080);
}

TEST(Words, ReadsDurations) {
  EXPECT_EQ(parse_duration("600ms"), 600);
  EXPECT_EQ(parse_duration(" 1.5 S "), 1500);
  EXPECT_EQ(parse_duration("2m"), 120e3);
  EXPECT_EQ(parse_duration("250us"), 0.25);
  EXPECT_EQ(parse_duration("0"), 0);
  for (const char* text : {"", "600", "ms", "-1s", "1d", "infs", "1e308h", "1s2"})
    EXPECT_FALSE(parse_duration(text)) << text;
}

}  // namespace
}  // namespace miser::base
