// Files as spreadsheets and other tools export them.

#include <gtest/gtest.h>

#include "loop/measure/workload/test_files.h"

namespace miser::measure {
namespace {

using namespace test_files;
using namespace std::string_literals;

WorkloadOptions naming(Texts columns) { return {.columns = std::move(columns), .salt = 1}; }

std::string notes_of(const std::string& extension, const std::string& text, Texts columns = {}) {
  return base::join(load_file(extension, text, naming(std::move(columns)))->notes(), " ");
}

// The arrival of the last of some requests in milliseconds, or the error.
std::string last_arrival(const Texts& times, Texts columns = {}, const std::string& name = "timestamp") {
  std::string text = name + ";prompt_tokens;completion_tokens\n";
  for (const std::string& time : times) text += time + ";9;1\n";
  const std::string last = read("csv", text, naming(std::move(columns))).back();
  return last.substr(last.find('@') + 1);
}

TEST(ExportedTimes, CountsSince1970ShowTheirUnitByTheirSize) {
  for (const Texts& times :
       {Texts{"1798897527", "1798897537.5"}, Texts{"1798897527000", "1798897537500"},
        Texts{"1798897527000000", "1798897537500000"}, Texts{"1,798,897,527,000", "1,798,897,537,500"},
        Texts{"1798897527000000000", "1798897537500000000"}})
    EXPECT_EQ(last_arrival(times), "10500") << times[0];
  EXPECT_EQ(read("jsonl", R"({"timestamp": 1798897527, "input_length": 9, "output_length": 1}
                             {"timestamp": 1798897529, "input_length": 9, "output_length": 1})")[1],
            "9 >1! @2000");
  EXPECT_TRUE(last_arrival({"1.7989E+12", "1.7989E+12"}).starts_with("line 2: timestamp must be written with all its"));
}

TEST(ExportedTimes, SmallCountsAreSecondsUnlessTheirNameOrTheUserSays) {
  EXPECT_EQ(last_arrival({"0", "2000"}), "2e+06");
  EXPECT_EQ(last_arrival({"0", "2000"}, {"time=timestamp:us"}), "2");
  EXPECT_EQ(last_arrival({"0", "2000"}, {"time=Sent (ms)"}, "Sent (ms)"), "2000");
  EXPECT_EQ(last_arrival({"0", "2"}, {}, "relative_timestamp"), "2000");
}

TEST(ExportedTimes, ASpreadsheetsDaysAreReadOrAskedAbout) {
  EXPECT_EQ(last_arrival({"45246.7609490741", "45246,7609837963"}), "3000");
  const Texts either = {"45246.5", "45248.5"};
  EXPECT_TRUE(last_arrival(either).ends_with("give --column 'time=timestamp:s' or 'time=timestamp:days'"));
  EXPECT_EQ(last_arrival(either, {"time=timestamp:s"}), "2000");
  EXPECT_EQ(last_arrival(either, {"time=timestamp:days"}), "1.728e+08");
  EXPECT_EQ(last_arrival({"45246", "45248"}), "2000");
}

TEST(ExportedTimes, DatesMayBeWrittenInManyWays) {
  for (const char* time : {"2027-01-02T13:01:00.000Z", R"("""2027-01-02T13:01:00.000Z""")", "2027-01-02 14:01+01:00",
                           "2027-1-2 1:01:00 PM", "[02/Jan/2027:08:01:00 -0500]", "Sat, 02 Jan 2027 13:01:00 GMT",
                           "January 2, 2027, 1:01 pm", "Jan 2, 2027 @ 13:01:00.000", "02.01.2027 13:01:00",
                           "Sat Jan 02 2027 14:01:00 GMT+0100", "2027.01.02 13:01:00"})
    EXPECT_EQ(last_arrival({"2027-01-02 13:00:00", time}), "60000") << time;
  EXPECT_TRUE(last_arrival({"2027-01-02 13:00:00", "5"}).starts_with("line 3: timestamp must be written in the same"));
  EXPECT_TRUE(last_arrival({"2027-01-02 13:00:00"}, {"time=timestamp:ms"}).starts_with("timestamp holds dates"));
}

TEST(ExportedTimes, TheOrderOfDayAndMonthIsNeverGuessed) {
  EXPECT_EQ(last_arrival({"1/2/2027 11:59:59 AM", "1/2/2027 12:00:01 PM"}), "2000");
  EXPECT_EQ(last_arrival({"12/01/2027 23:59:59", "13/01/2027 00:00:01"}), "2000");
  EXPECT_EQ(last_arrival({"01/12/2027 23:59:59", "01/13/2027 00:00:01"}), "2000");
  const Texts either = {"01/02/2027 23:59:59", "02/02/2027 00:00:01"};
  EXPECT_TRUE(last_arrival(either).starts_with("timestamp may have the day or the month first"));
  EXPECT_EQ(last_arrival(either, {"time=timestamp:dmy"}), "2000");
  EXPECT_EQ(last_arrival(either, {"time=timestamp:mdy"}), "2.592e+09");
  EXPECT_TRUE(last_arrival({"13/01/2027 10:00", "01/13/2027 10:00"}).starts_with("the dates of timestamp do not all"));
}

TEST(ExportedTable, QuestionsAndAnswersGoByManyNames) {
  for (const char* header :
       {"Q,A", "User Question,Expected Answer", "Question,Correct Answer", "user_input,reference"}) {
    EXPECT_EQ(read("csv", header + "\nWho?,Ada"s), Texts{"user:Who? >256 =Ada"}) << header;
    EXPECT_EQ(read("txt", header + "\nWho?,Ada"s), Texts{"user:Who? >256 =Ada"}) << header;
  }
  EXPECT_EQ(read("csv", "Q,A,B\nWho?,Ada,Bob"), Texts{"user:Who? >256"});
  EXPECT_EQ(read("txt", "```\nQuestion\tNotes\nWho, me?\tx\n```"), Texts{"user:Who, me? >256"});
  EXPECT_EQ(read("txt", "Question\nWho, me?"), Texts{"user:Who, me? >256"});
  EXPECT_EQ(read("txt", "Question, please\nWho?"), (Texts{"user:Question, please >256", "user:Who? >256"}));
}

TEST(ExportedTable, AColumnCanBeNamed) {
  const std::string text = "Frage,Lösung,prompt,gesendet\nWer?,Ada,old,5\nWo?,,old,7";
  EXPECT_EQ(read("txt", text, naming({"frage", "answer=Lösung", "time=gesendet"})),
            (Texts{"user:Wer? >256 =Ada @0", "user:Wo? >256 @2000"}));
  EXPECT_EQ(read("csv", "input,output\na,b", naming({"prompt=output", "answer=input"})), Texts{"user:b >256 =a"});
  EXPECT_EQ(read("jsonl", R"({"问题": "a", "答案": "b", "messages": []})", naming({"问题", "answer=答案"})),
            Texts{"user:a >256 =b"});
  EXPECT_EQ(read("csv", "prompt,in,out\na,9,2", naming({"prompt_tokens=in", "output-tokens=out"})), Texts{"9 >2!"});
  EXPECT_TRUE(read("csv", "Frage\nWer?")[0].ends_with("Name one with --column prompt=NAME"));
  EXPECT_TRUE(read("csv", text, naming({"Fragen"}))[0].starts_with(R"(no column is named "Fragen")"));
  EXPECT_TRUE(read("csv", text, naming({"answer=Antwort"}))[0].starts_with(R"(no entry has "Antwort")"));
  for (const Texts& wrong : {Texts{"reply=a"}, Texts{"answer="}, Texts{"a", "prompt=b"}})
    EXPECT_EQ(load_file("csv", text, naming(wrong)).error().kind, ErrorKind::usage);
}

TEST(ExportedTable, AColumnMayBeNested) {
  const std::string text = R"({"inputs": {"question": "a"}, "outputs": [{"x/y": "b"}]})";
  for (const Texts& names :
       {Texts{"inputs.question", "answer=outputs.0.x/y"}, Texts{"/inputs/question", "answer=/outputs/0/x~1y"}}) {
    EXPECT_EQ(read("jsonl", text, naming(names)), Texts{"user:a >256 =b"}) << names[0];
    EXPECT_EQ(notes_of("jsonl", text, names).find("Not read"), std::string::npos);
  }
  EXPECT_TRUE(read("jsonl", text, naming({"inputs.query"}))[0].starts_with(R"(line 1: there is no "inputs.query")"));
}

TEST(ExportedTable, AStrayQuoteMergesNoRowsUnnoticed) {
  const std::string tabs = "prompt\tanswer\n\"To be\ta\n\"Hamlet\" is?\tb\n5\"\tc\n\"x \"\"y\"\"\"\td\n";
  EXPECT_EQ(read("tsv", tabs),
            (Texts{"user:\"To be >256 =a", "user:\"Hamlet\" is? >256 =b", "user:5\" >256 =c", "user:x \"y\" >256 =d"}));
  EXPECT_TRUE(notes_of("tsv", tabs).starts_with("2 entries, first on line 2, had a quote that encloses no cell"));
  EXPECT_EQ(read("tsv", "prompt\tanswer\n\"a\nb\"\tc"), Texts{"user:a\nb >256 =c"});
  EXPECT_NE(notes_of("csv", "prompt,answer\n\"To be,a\nSecond,b\n5\",c").find("look like rows"), std::string::npos);
}

TEST(ExportedTable, MarkdownsRulesAreNoPrompts) {
  EXPECT_EQ(read("md", "| prompt | answer |\n|:--|--:|\n| \"a\" \\| b | c |\n"), Texts{"user:\"a\" | b >256 =c"});
  EXPECT_EQ(read("txt", "| prompt |\n| --- |\n| a |\n"), Texts{"user:a >256"});
  EXPECT_EQ(read("md", "a\n---\nb"), (Texts{"user:a >256", "user:b >256"}));
  EXPECT_TRUE(read("md", "| Frage |\n|---|\n| a |")[0].ends_with("--column prompt=NAME"));
}

TEST(ExportedTable, ADataFrameReadsInEachOrientation) {
  for (const char* text :
       {R"({"question": {"0": "a", "1": "b"}, "answer": {"0": "c", "1": null}})",
        R"({"0": {"question": "a", "answer": "c"}, "1": {"question": "b", "answer": null}})",
        R"({"columns": ["question", "answer"], "index": [0, 1], "data": [["a", "c"], ["b", null]]})"})
    EXPECT_EQ(read("json", text), (Texts{"user:a >256 =c", "user:b >256"})) << text;
}

TEST(OtherBenchmarks, RagasAndLongBench) {
  EXPECT_EQ(read("jsonl", R"({"question": "q", "contexts": ["a", "b"], "answer": "old", "ground_truth": "t"})"),
            Texts{"user:a\n\nb\n\nq >256 =t"});
  EXPECT_EQ(read("jsonl", R"({"input": "", "context": "c", "answers": ["s"]})"), Texts{"user:c >256 =s"});
}

TEST(ExportedLog, RequestsOfMessagesAndResponsesBecomeChats) {
  const std::string messages =
      R"({"system": [{"type": "text", "text": "s"}], "max_tokens": 9, "messages": [{"role": "user", "content": "u"}]})";
  const std::string responses = R"({"instructions": "s", "input": "u", "max_output_tokens": 9})";
  for (const std::string& text : {messages, R"({"params": )" + messages + "}", R"({"input": )" + messages + "}",
                                  responses, R"({"url": "/v1/responses", "body": )" + responses + "}"})
    EXPECT_TRUE(read("jsonl", text)[0].starts_with("system:s|user:u >9")) << read("jsonl", text)[0];
  EXPECT_NE(notes_of("jsonl", R"({"instructions": "s", "input": "u", "tools": [{"type": "web_search"}]})")
                .find("had a request of Responses in which tools[].type is"),
            std::string::npos);
  EXPECT_EQ(read("jsonl", R"({"params": {"messages": [{"role": "user"}]}})"),
            Texts{"line 1: in this request of Messages, messages[0].content is required"});
}

TEST(ExportedTable, ColumnsThatAreNotReadAreNamed) {
  EXPECT_TRUE(notes_of("csv", "ID,Question,Solution\n1,a,\n2,b,c").starts_with(R"(Not read: "Solution". --column)"));
  EXPECT_NE(notes_of("csv", "sent,input_tokens,output_tokens\n1,9,1").find(R"("sent". --column)"), std::string::npos);
  EXPECT_NE(notes_of("txt", "Frage\tAntwort\nWer?\tAda").find("had a tab"), std::string::npos);
  EXPECT_EQ(notes_of("csv", "id,prompt,max_tokens\n1,a,5"), "");
}

TEST(ExportedLog, LiteLlmWithoutMessagesIsATraceFromItsStartTimes) {
  const std::string text =
      "request_id,prompt_tokens,completion_tokens,startTime,endTime,messages,response\n"
      "b,30,2,2027-01-02 10:00:10.5,2027-01-02 10:00:13,{},{}\na,12,7,2027-01-02 10:00:00,2027-01-02 10:00:30,{},{}\n";
  EXPECT_EQ(read("csv", text), (Texts{"12 >7! @0", "30 >2! @10500"}));
  EXPECT_EQ(read("json", R"([{"messages": {}, "prompt_tokens": 9, "completion_tokens": 1}])"), Texts{"9 >1!"});
}

TEST(ExportedLog, MessagesAndRepliesInsideCellsAreUnpacked) {
  const std::string text = R"csv(id,traceId,type,startTime,input,output
1,t,GENERATION,"""2027-01-02T10:00:00.000Z""","[{""role"":""system"",""content"":""s""},{""role"":""user"",""content"":""a""}]","{""role"":""assistant"",""content"":""b""}"
2,t,SPAN,"""2027-01-02T10:00:01.000Z""",,
3,t,GENERATION,"""2027-01-02T10:00:02.000Z""","{""messages"":[{""role"":""user"",""content"":""c""}],""max_tokens"":5}","{""choices"":[{""message"":{""content"":""d""}}]}"
4,t,GENERATION,"""2027-01-02T10:00:03.000Z""","""e,\nf""","{""city"":""g""}")csv";
  EXPECT_EQ(read("csv", text, naming({"time=startTime"})),
            (Texts{"system:s|user:a >256 =b @0", "user:c >5 =d @2000", "user:e,\nf >256 ={\"city\":\"g\"} @3000"}));
  EXPECT_NE(notes_of("csv", text).find("replayed only with --column time=startTime"), std::string::npos);
  EXPECT_EQ(read("jsonl", R"({"input": {"question": "a"}, "expectedOutput": "b"})"), Texts{"user:a >256 =b"});
  EXPECT_EQ(read("jsonl", R"({"prompt": "{\"text\": 1}"})"), Texts{R"(user:{"text": 1} >256)"});
  EXPECT_TRUE(read("csv", "messages\n\"[{'role': 'user', 'content': 'a'}]\"")[0].ends_with("or export JSON Lines"));
}

TEST(OtherBenchmarks, AiPerfsTurnsAndGuideLlmsCounts) {
  const std::string turns =
      R"({"session_id": "s", "turns": [{"text": "a", "output_length": 3}, {"texts": [{"contents": ["b", "c"]}], "delay": 10}]})";
  EXPECT_EQ(read("jsonl", turns), (Texts{"user:a >3!", "user:a|assistant:R|user:b\n\nc >256"}));
  EXPECT_NE(notes_of("jsonl", turns).find("--think-time"), std::string::npos);
  EXPECT_EQ(read("jsonl", R"({"turns": [{"image": "a.png"}]})"), Texts{"line 1: each turn needs a text"});
  EXPECT_EQ(read("jsonl", R"({"prompt": "a", "prompt_tokens_count": 4, "output_tokens_count": 7})"),
            Texts{"user:a >7!"});
  EXPECT_EQ(read("csv", "input_tokens_count,completion_tokens_count\n9,7"), Texts{"9 >7!"});
}

TEST(OtherFiles, AreNamedForWhatTheyAre) {
  for (const auto& [bytes, words] : std::vector<std::pair<std::string, std::string>>{
           {"PK\3\4\0\0xl/workbook.xml"s, "an Excel workbook; export it as CSV"},
           {"PAR1\x15\4", "a Parquet file"},
           {"\x1F\x8B\x08", "compressed with gzip"},
           {R"(::1 - - [02/Jan/2027:10:00:00 +0000] "POST /ask HTTP/1.1" 200 512 "-" "curl")", "a server's log"},
           {"INFO:     Started server process [7]\nINFO:     Waiting", "a server's log"},
           {"2027-01-02 10:00:00,123 - app - INFO - ready\n", "a server's log"},
           {"[GIN] 2027/01/02 - 10:00:00 | 200 | 1s", "a server's log"}}) {
    for (const char* extension : {"csv", "log"})
      EXPECT_TRUE(read(extension, bytes)[0].starts_with("this is " + words)) << bytes;
  }
  EXPECT_EQ(read("txt", "What does ERROR: 5 mean?\nINFO: is it a level?").size(), 2);
  EXPECT_TRUE(read("json", R"({"resourceSpans": []})")[0].find("miser isolate") != std::string::npos);
}

TEST(OtherFiles, Utf16ReadsLikeUtf8) {
  EXPECT_EQ(read("txt", "\xFF\xFEQ\0\t\0A\0\n\0\xE9\0\t\0\x3D\xD8\x42\xDE"s), Texts{"user:é >256 =🙂"});
  EXPECT_EQ(read("txt", "\xFE\xFF\0\xE9"s), Texts{"user:é >256"});
  EXPECT_TRUE(read("txt", "\xFF\xFE\x42\xDE")[0].starts_with("this is not valid UTF-16"));
}

}  // namespace
}  // namespace miser::measure
