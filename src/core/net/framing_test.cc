#include "core/net/framing.h"

#include <gtest/gtest.h>

namespace miser::net {
namespace {

using Texts = std::vector<std::string>;

Texts events_of(const Texts& pieces) {
  Texts events;
  const auto take = [&](auto type, auto data) { events.push_back(fmt::format("{}|{}", type, data)); };
  SseFramer framer;
  for (const std::string& piece : pieces) EXPECT_TRUE(framer.feed(piece, take).ok());
  framer.finish(take);
  return events;
}

TEST(SseFramer, ReadsTheWholeGrammarSplitAtEveryTwoBytes) {
  const Texts lines = {"\uFEFFdata: one", "",      ": comment",  "",          "event: add",     "id: 7", "retry: 5",
                       "data:two",        "data",  "data:  é: ", "",          "event: no data", "",      "",
                       "datum: x",        "data:", "",           "data: last"};
  const Texts expected = {"|one", "add|two\n\n é: ", "|", "|last"};
  for (const char* ending : {"\n", "\r", "\r\n"}) {
    std::string text;
    for (const std::string& line : lines) text += line + ending;
    for (size_t a = 0; a <= text.size(); ++a) {
      for (size_t b = a; b <= text.size(); ++b) {
        ASSERT_EQ(events_of({text.substr(0, a), text.substr(a, b - a), text.substr(b)}), expected) << a << " " << b;
      }
    }
  }
}

TEST(SseFramer, ErrorsOutsideTheGrammarAreEvents) {
  EXPECT_EQ(events_of({"error: oom\n\n{\"error\":1}\n\ndata: a\nerror: text\n\n"}),
            (Texts{"error|oom", "|{\"error\":1}", "|a"}));
}

TEST(SseFramer, EndingsMayBeMixed) {
  EXPECT_EQ(events_of({"data: a\r\n\ndata: b\n\rdata: c\r\r\ndata: d"}), (Texts{"|a", "|b", "|c", "|d"}));
}

TEST(SseFramer, AnEventEndingInCrDoesNotWaitForTheNextByte) {
  int events = 0;
  ASSERT_TRUE(SseFramer().feed("data: a\r\r", [&](auto, auto) { ++events; }).ok());
  EXPECT_EQ(events, 1);
}

TEST(SseFramer, BoundsALineAndAnEvent) {
  const auto never = [](auto, auto) { FAIL(); };
  EXPECT_EQ(SseFramer(12).feed("data: 1234567", never).error().message, "a line is longer than 12 B");
  EXPECT_EQ(SseFramer(12).feed("data: 123456\ndata: 123456\n\n", never).error().message,
            "an event is longer than 12 B");
}

TEST(LineFramer, GivesALastLineWithoutAnEnding) {
  Texts lines;
  const auto take = [&](std::string_view line) { lines.emplace_back(line); };
  LineFramer framer;
  for (const char* piece : {"{}\r", "\n[", "1]\n\n2"}) ASSERT_TRUE(framer.feed(piece, take).ok());
  framer.finish(take);
  EXPECT_EQ(lines, (Texts{"{}", "[1]", "", "2"}));
}

}  // namespace
}  // namespace miser::net
