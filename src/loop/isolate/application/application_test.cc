#include "loop/isolate/application/application.h"

#include <gtest/gtest.h>

#include "core/base/json.h"
#include "loop/isolate/application/test_application.h"

namespace miser::isolate::simulated {
namespace {

using traces::sketch_of;
using traces::Span;
using traces::SpanKind;

class Application : public ::testing::Test {
 protected:
  const Diagnosis& judge(const traces::TraceSet& set, std::string_view slo = "total.p95=300ms") {
    result = diagnose_traces(set, slo.empty() ? std::nullopt : std::optional(*run::Slo::parse(slo)));
    return result.diagnosis;
  }
  const Diagnosis& judge(const std::function<void(Script&)>& handler, std::string_view slo = "total.p95=300ms",
                         Traffic traffic = {}) {
    model.free_at.clear();
    return judge(simulate(handler, traffic), slo);
  }

  Span& answer(Script& s, std::string name = "answer") {
    return s.call(model, std::move(name), s.about(200), s.about(20));
  }

  std::string verdict() const { return fmt::format("{} in {}", name(result.diagnosis.cause), result.diagnosis.stage); }
  bool advises(std::string_view lever) const {
    return std::ranges::count(result.diagnosis.actions, lever, &Action::lever) > 0;
  }
  bool doubts(std::string_view words) const {
    return std::ranges::any_of(result.diagnosis.doubts,
                               [&](const std::string& doubt) { return doubt.find(words) != std::string::npos; });
  }

  SimulatedModel model;
  ApplicationDiagnosis result;
};

TEST_F(Application, DoesNotSumParallelStagesNorChargeBackgroundWork) {
  judge([&](Script& s) {
    // It outlives most requests, and sometimes ends just before one does.
    s.work("audit", s.between(800, 3000));
    for (int i = 0; i < 6; ++i) {
      s.now = 0;
      s.work("search", 300, SpanKind::retrieval);
    }
    s.work("rerank", 500, SpanKind::rerank);
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in rerank");
  EXPECT_EQ(std::ranges::count(result.stages, "audit", &StageCost::stage), 0);
  EXPECT_NEAR(std::ranges::find(result.stages, "search", &StageCost::stage)->ms, 300, 15);
  EXPECT_FALSE(advises("parallelize"));
}

TEST_F(Application, DoesNotLetSideWorkHoldBackAPrediction) {
  judge([&](Script& s) {
    s.work("analytics", s.between(2200, 2800));
    s.now = 0;
    s.work("search", 2000, SpanKind::retrieval);
    s.work("search", 1000, SpanKind::retrieval);
    answer(s);
  });
  const auto halved = std::ranges::find(result.diagnosis.actions, "shorten_stage", &Action::lever);
  ASSERT_NE(halved, result.diagnosis.actions.end());
  EXPECT_NEAR(*halved->gain_ms, 1550, 60);
}

TEST_F(Application, NamesTheAuthorsSpanAroundALibrarys) {
  judge([&](Script& s) {
    s.span("grade", SpanKind::chain, [&] {
      s.span("RunnableSequence", SpanKind::chain, [&] {
        s.span("ChatOpenAI", SpanKind::model, [&] { s.call(model, "ChatCompletion", 100, s.about(200)); });
      });
    });
    answer(s);
  });
  EXPECT_EQ(verdict(), "decode in grade");
  judge([&](Script& s) {
    s.span("get_weather", SpanKind::tool, [&] { s.work("GET", 900, SpanKind::http); });
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in get_weather");
  EXPECT_EQ(result.stages[0].span, "GET");
  // A span around several kinds of work names none of them.
  judge([&](Script& s) {
    s.span("pipeline", SpanKind::chain, [&] {
      s.span("VectorIndexRetriever.retrieve", SpanKind::retrieval,
             [&] { s.work("VectorIndexRetriever._retrieve", 400, SpanKind::retrieval); });
      answer(s, "OpenAI.chat");
    });
  });
  EXPECT_EQ(verdict(), "application in VectorIndexRetriever.retrieve");
}

TEST_F(Application, TakesSpansBesideACallForPartsOfIt) {
  judge([&](Script& s) {
    Span outer = s.call(model, "ChatOpenAI", 100, s.about(200));
    s.now = 2;
    s.span("ChatCompletion", SpanKind::model, [&] { s.now = outer.end - 1; }).call = outer.call;
    s.now = 3;
    s.work("POST", 30, SpanKind::http);
    s.now = outer.end;
  });
  EXPECT_EQ(verdict(), "decode in ChatOpenAI");
  ASSERT_EQ(result.diagnosis.actions.at(0).lever, "shorter_replies");
  EXPECT_LT(result.diagnosis.actions[0].predicted->ms, 0.55 * *result.diagnosis.measured);
}

TEST_F(Application, ReadsAStreamingPipelineAsASeries) {
  const auto pipeline = [&](Script& s, double retrieval_ms, int tokens) {
    s.work("analytics", s.between(500, 4000));
    s.now = 0;
    s.span("RunnableSequence", SpanKind::chain, [&] {
      s.span("retrieve", SpanKind::chain, [&] { s.work("HandbookRetriever", retrieval_ms, SpanKind::retrieval); });
      s.now -= 15;
      s.work("rerank", 100, SpanKind::chain);
      const Span reply = s.call(model, "ChatOpenAI", s.about(300), s.about(tokens));
      s.now = reply.start + *reply.call.first_token;
      s.span("StrOutputParser", SpanKind::chain, [&] { s.now = reply.end + 10; });
    });
    // The HTTP client's span has the root for its parent.
    const double end = std::exchange(s.now, 1);
    s.work("GET", 0.9 * retrieval_ms, SpanKind::http);
    s.now = end;
  };
  judge([&](Script& s) { pipeline(s, 200, 300); });
  EXPECT_EQ(verdict(), "decode in ChatOpenAI");
  judge([&](Script& s) { pipeline(s, 2500, 30); });
  EXPECT_EQ(verdict(), "application in HandbookRetriever");
  EXPECT_NEAR(*result.diagnosis.actions.at(0).gain_ms, 1300, 60);
}

TEST_F(Application, FindsWhereAnUninstrumentedGapIs) {
  const Diagnosis& diagnosis = judge([&](Script& s) {
    s.work("retrieve", 30, SpanKind::retrieval);
    s.now += 800;
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in POST /ask");
  EXPECT_EQ(diagnosis.evidence.at(2), "No child span covers that time. Its longest stretch comes before answer.");
}

TEST_F(Application, SeesAQueueInALockOfItsOwn) {
  double free_at = 0;
  const auto handler = [&](Script& s) {
    const int burst = s.number / 30;
    const double arrives = 200.0 * s.number + s.between(0, 190) + 3000.0 * burst;
    s.arrive_at(arrives);
    s.span("generate", SpanKind::other, [&] {
      s.now = std::max(0.0, free_at - arrives);
      s.call(model, "chat m", 200, s.about(26));
    });
    free_at = arrives + s.now;
  };
  judge(handler, "total.p95=500ms");
  EXPECT_EQ(verdict(), "queue in generate");
}

TEST_F(Application, SeesColdStartsWhereCallsAlwaysOverlap) {
  model.load_ms = 3000;
  model.keep_alive_ms = 5000;
  const auto handler = [&](Script& s) {
    const int burst = s.number / 10;
    s.arrive_at(700.0 * s.number + 10000.0 * burst);
    s.call(model, "answer", s.about(300), s.about(160));
  };
  judge(handler, "total.p95=2s");
  EXPECT_EQ(verdict(), "cold_start in answer");
}

TEST_F(Application, TakesAQueueAndANetworkFromTheServersSpan) {
  for (const auto& [queue, network, expected] :
       {std::tuple{900.0, 5.0, "queue in answer"}, {5.0, 900.0, "network in answer"}}) {
    const double waits = queue;
    const double travels = network;
    judge([&](Script& s) {
      s.span("answer", SpanKind::model, [&] {
        s.now += travels;
        Span& served = answer(s, "chat m");
        served.service = "server";
        served.call.queue = waits;
        *served.call.first_token += waits;
        s.now = served.end += waits;
      });
    });
    EXPECT_EQ(verdict(), expected);
  }
}

TEST_F(Application, SaysUnknownWhereTokensExplainNothing) {
  model.fixed_ms = 1500;
  EXPECT_EQ(judge([&](Script& s) { s.call(model, "answer", s.about(1000), s.about(20)); }).next_run,
            "miser isolate MODEL_SERVER_URL");
  EXPECT_EQ(verdict(), "unknown in answer");
  judge([&](Script& s) { s.work("answer", s.between(300, 3000), SpanKind::model); });
  EXPECT_EQ(verdict(), "unknown in answer");
  EXPECT_TRUE(doubts("lack the token counts"));
}

TEST_F(Application, DoubtsASplitThatEqualLengthsCannotShow) {
  model.records_first_token = false;
  judge([&](Script& s) { s.call(model, "answer", 5000, 20); });
  EXPECT_TRUE(doubts("vary too little"));
}

TEST_F(Application, DoesNotTakeUnreportedCacheMissesForJitter) {
  std::vector<std::string> documents(1);
  judge(
      [&](Script& s) {
        const bool misses = s.number == 0 || s.chance(0.2);
        if (misses) documents[0] = s.words(500);
        Span& span = s.call(model, "answer", 5000, s.about(20), misses ? 0 : 4900);
        span.call.cached_tokens.reset();
        span.input = sketch_of(documents[0] + s.words(10));
      },
      "total.p95=500ms");
  EXPECT_EQ(verdict(), "prefill in answer");
}

TEST_F(Application, SeesAChangingStartInAnAgentsFirstTurn) {
  std::string policy;
  for (int i = 0; i < 300; ++i) policy += fmt::format("rule{} ", i);
  judge([&](Script& s) {
    const std::string prompt = s.words(2) + policy;
    for (int turn = 0; turn < 3; ++turn) {
      s.call(model, "agent", 9000 + s.about(100), s.about(10), turn == 0 ? 0 : 9000).input =
          sketch_of(prompt + s.words(5));
    }
  });
  EXPECT_EQ(verdict(), "prefill in agent");
  EXPECT_EQ(result.diagnosis.actions.at(0).lever, "stable_prefix");
}

TEST_F(Application, KeepsCallsInSeriesThatPassTextOn) {
  for (const bool chained : {true, false}) {
    judge([&](Script& s) {
      const std::string question = s.words(12);
      std::string last;
      for (const char* step : {"outline", "draft", "polish"}) {
        Span& span = answer(s, step);
        span.input = sketch_of(step + s.words(80) + question + (chained ? last : ""));
        span.output = sketch_of(last = s.words(20));
      }
    });
    EXPECT_EQ(advises("parallelize"), !chained);
  }
  judge([&](Script& s) {
    for (const char* step : {"embed", "search", "format"}) s.work(step, 300);
    answer(s);
  });
  EXPECT_FALSE(advises("parallelize"));
}

TEST_F(Application, CountsRepeatedSpansAndTheirPauseAsRetries) {
  judge([&](Script& s) {
    if (s.chance(0.3)) {
      s.work("lookup", 20, SpanKind::tool).failed = true;
      s.work("sleep", 900);
    }
    s.work("lookup", 20, SpanKind::tool);
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in lookup");
  EXPECT_LT(result.diagnosis.actions.at(0).predicted->ms, 320);
}

TEST_F(Application, NamesWhereFailuresBegin) {
  for (const int status : {429, 500}) {
    traces::TraceSet set = simulate([&](Script& s) {
      Span& span = answer(s);
      if (s.chance(0.3)) span.http_status = status;
    });
    for (traces::Trace& trace : set.traces) trace.spans[0].failed = trace.spans[1].http_status.has_value();
    EXPECT_EQ(judge(set, "total.p95=1s").limit, "errors");
    EXPECT_EQ(verdict(), status == 429 ? "rate_limit in answer" : "errors in answer");
    EXPECT_FALSE(result.diagnosis.actions.at(0).predicted);
  }
}

TEST_F(Application, CountsToTheFirstTokenThatTheUserGets) {
  const auto handler = [&](Script& s) {
    s.call(model, "rewrite", 100, 11).call.streamed = false;
    s.call(model, "answer", 400, 200);
  };
  EXPECT_NEAR(*judge(handler, "ttft.p95=1s").measured, 120 + 100, 10);
  EXPECT_EQ(result.diagnosis.target_met, true);

  // An ASGI server's messages show whether the stream was passed on.
  for (const bool held : {true, false}) {
    judge(
        [&](Script& s) {
          const Span reply = s.call(model, "answer", 400, 200);
          for (int i = 0; i < 5; ++i) {
            s.now = held ? reply.end : reply.start + *reply.call.first_token + 100 * i;
            s.work("POST /ask http send", 0.1);
          }
          s.now = reply.end + 1;
        },
        "ttft.p95=1s");
    EXPECT_NEAR(*result.diagnosis.measured, held ? 1730 : 200, 110);
    EXPECT_EQ(advises("stream"), held);
  }
}

TEST_F(Application, CountsStreamedReasoningBeforeTheAnswer) {
  const auto handler = [&](Script& s) { s.call(model, "answer", 400, 500).call.reasoning_tokens = 450; };
  EXPECT_EQ(judge(handler, "ttft.p95=1s").target_met, true);
  EXPECT_NEAR(*judge(handler, "ttfa.p95=1s").measured, 100 + 450 * 8, 150);
  EXPECT_EQ(result.diagnosis.actions.at(0).lever, "less_reasoning");
}

TEST_F(Application, NeverSaysMetOnAnEstimateOrOnTooLittle) {
  model.records_first_token = false;
  const auto streamed = [&](Script& s) { s.call(model, "answer", s.about(400), s.about(200)).call.streamed = true; };
  EXPECT_EQ(judge(streamed, "ttft.p95=1s").target_met, std::nullopt);
  EXPECT_TRUE(doubts("estimated"));
  EXPECT_EQ(judge(streamed, "ttft.p95=9s").target_met, true);
  EXPECT_EQ(judge(streamed, "total.p95=9s,itl.p99=1s").target_met, std::nullopt);
  EXPECT_EQ(judge(streamed, "total.p95=9s", {.requests = 10}).target_met, std::nullopt);
  EXPECT_EQ(judge(traces::TraceSet()).target_met, std::nullopt);
  judge([&](Script& s) { s.call(model, "answer", 400, s.about(200)); }, "ttft.p95=1s");
  EXPECT_TRUE(doubts("neither first-token times"));
  // The handler returns a stream, and its span ends before the reply has begun.
  const auto returns_early = [&](Script& s) {
    streamed(s);
    s.now = 10;
  };
  EXPECT_EQ(judge(returns_early, "total.p95=1s").target_met, std::nullopt);
}

TEST_F(Application, JudgesTheTimeForEachToken) {
  EXPECT_NEAR(*judge([&](Script& s) { answer(s); }, "tpot.p95=5ms").measured, 8.2, 0.2);
  EXPECT_EQ(verdict(), "decode in answer");
  EXPECT_FALSE(advises("shorter_replies"));
}

TEST_F(Application, ChoosesATargetThatTheTracesCanShow) {
  judge([&](Script& s) { answer(s); }, "");
  EXPECT_EQ(result.verdict.slo.text(), run::Slo::chat().text());
  model.records_first_token = false;
  EXPECT_EQ(judge([&](Script& s) { answer(s); }, "").limit, "total.p95");
  EXPECT_TRUE(result.target_assumed);
}

TEST_F(Application, JudgesEachEndpointByItself) {
  traces::TraceSet set = simulate(
      [&](Script& s) {
        if (s.number % 40 == 0) s.work("rerank", 2000, SpanKind::rerank);
        if (s.number % 4 == 0) answer(s);
      },
      {.requests = 800});
  for (size_t i = 0; i < set.traces.size(); ++i) {
    set.traces[i].spans[0].name = i % 40 == 0  ? fmt::format("GET /orders/{}/summary", i)
                                  : i % 4 == 0 ? "POST /chat"
                                               : "GET /health";
  }
  judge(set, "total.p95=1s");
  EXPECT_EQ(verdict(), "application in rerank");
  EXPECT_EQ(result.endpoint, "GET /orders/{id}/summary");
  EXPECT_EQ(result.requests, 20u);
  EXPECT_EQ(result.notes.at(0), "Not judged, since they call no model, retriever or tool: GET /health (600).");
  EXPECT_EQ(judge_traces(set, run::Slo::chat(), "POST /chat").run.requests.size(), 180u);
}

TEST_F(Application, DoesNotBlameASpanThatAnothersEndCancels) {
  judge([&](Script& s) {
    const double end = s.call(model, "answer", 100, s.about(200)).end;
    s.now = 0.5;
    s.span("typing", SpanKind::other, [&] { s.now = end + 3; });
  });
  EXPECT_EQ(verdict(), "decode in answer");
  judge([&](Script& s) {
    const double end = s.work("primary", 1500).end;
    s.now = 0;
    s.span("backup", SpanKind::other, [&] { s.now = end + 0.5; }).failed = true;
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in primary");
}

TEST_F(Application, FollowsTheBranchThatTheNextSpanKeepsTimeWith) {
  judge([&](Script& s) {
    const double end = s.work("first", 300).end;
    s.now = 0;
    s.work("beside", s.between(700, 820));
    s.now = end + 600;
    s.work("second", 100);
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in POST /ask");
  EXPECT_EQ(std::ranges::count(result.stages, "beside", &StageCost::stage), 0);
}

TEST_F(Application, DoesNotExpectAFasterStageToChangeItsTimeouts) {
  judge([&](Script& s) {
    s.span("search", SpanKind::other, [&] { s.now += s.chance(0.3) ? s.between(2000, 2003) : s.between(200, 400); });
    answer(s);
  });
  ASSERT_FALSE(result.diagnosis.actions.empty());
  EXPECT_EQ(result.diagnosis.actions[0].lever, "shorten_timeout");
  EXPECT_NEAR(*result.diagnosis.actions[0].gain_ms, 1000, 10);
  EXPECT_FALSE(advises("shorten_stage"));
}

TEST_F(Application, TakesNeitherAnAfterthoughtNorARewrittenQueryForTheReply) {
  judge(
      [&](Script& s) {
        s.call(model, "answer", 200, s.about(300));
        answer(s, "suggest");
      },
      "ttft.p95=300ms");
  EXPECT_EQ(result.diagnosis.target_met, true);
  EXPECT_TRUE(doubts("first_token event"));
  judge(
      [&](Script& s) {
        answer(s, "rewrite");
        Span& whole = s.call(model, "answer", 200, s.about(300));
        whole.call.first_token.reset();
        whole.call.streamed = false;
      },
      "ttft.p95=300ms");
  EXPECT_EQ(verdict(), "decode in answer");
}

TEST_F(Application, DoesNotSayMetWhileUsersWaitOrFailElsewhere) {
  const traces::TraceSet healthy = simulate([&](Script& s) { answer(s); });
  const auto with_roots = [&](const std::function<void(traces::Trace&, traces::Trace&)>& change) {
    traces::TraceSet set;
    for (traces::Trace trace : healthy.traces) {
      traces::Trace other{.started = trace.started - 2000, .spans = {{.name = "POST /other", .end = 1999}}};
      change(trace, other);
      set.traces.insert(set.traces.end(), {trace, other});
    }
    std::ranges::stable_sort(set.traces, {}, &traces::Trace::started);
    return judge(set, "total.p95=1s");
  };
  EXPECT_EQ(with_roots([](auto&, auto&) {}).target_met, true);
  EXPECT_EQ(with_roots([](auto&, auto& other) { other.spans[0].failed = true; }).cause, Cause::errors);
  EXPECT_EQ(with_roots([](auto& trace, auto&) { trace.spans[1].failed = true; }).target_met, std::nullopt);
  EXPECT_TRUE(doubts("every call to a model failed"));
  const auto lose_context = [](traces::Trace& trace, traces::Trace& /*other*/) {
    trace.spans.erase(trace.spans.begin());
    trace.spans[0].parent = -1;
  };
  EXPECT_EQ(with_roots(lose_context).target_met, std::nullopt);
  EXPECT_TRUE(doubts("context is lost"));
  traces::TraceSet incomplete = healthy;
  incomplete.left_out = 30;
  EXPECT_EQ(judge(incomplete, "total.p95=1s").target_met, std::nullopt);
}

TEST_F(Application, DoesNotCountReasoningTwiceIfTheApplicationDropsIt) {
  traces::TraceSet set = simulate([&](Script& s) { s.call(model, "answer", 200, 200).call.reasoning_tokens = 150; });
  for (traces::Trace& trace : set.traces) trace.spans[0].call.first_token = *trace.spans[1].call.first_token + 150 * 8;
  EXPECT_NEAR(*judge(set, "ttfa.p95=300ms").measured, 60 + 150 * 8, 10);
  EXPECT_EQ(verdict(), "decode in answer");
}

TEST_F(Application, TakesASpanThatClosesLateForThePredecessor) {
  judge([&](Script& s) {
    s.span("retrieve", SpanKind::chain, [&] {
      s.work("search", 3000, SpanKind::retrieval);
      s.now += 150;
    });
    s.now -= 120;
    answer(s);
  });
  EXPECT_EQ(verdict(), "application in search");
}

TEST_F(Application, SeesReasoningInTokensThatTheTextLacks) {
  judge([&](Script& s) {
    const int thought = s.about(300);
    Span& call = s.call(model, "answer", s.about(200), thought + 30);
    *call.call.first_token += thought * model.output_ms;
    call.output = sketch_of(s.words(20));
  });
  EXPECT_EQ(verdict(), "decode in answer");
  EXPECT_EQ(result.diagnosis.actions.at(0).lever, "less_reasoning");
}

TEST_F(Application, DoesNotTakeACpusSlowPrefillForJitter) {
  model = {.prompt_ms = 1.7, .output_ms = 4.5};
  judge([&](Script& s) { s.call(model, "answer", 1900 + s.number, s.about(40)); }, "ttft.p95=1s",
        {.requests = 8, .clients = 1});
  EXPECT_EQ(verdict(), "prefill in answer");
}

TEST_F(Application, DoubtsTheRestIfOneStageBlocksAllRequests) {
  // Four requests begin together, and take turns at a stage of 100 ms.
  const auto in_bursts = [&](bool blocks) {
    judge([&](Script& s) {
      s.arrive_at(1.7e12 + 1250.0 * (s.number - s.number % 4));
      s.now = blocks ? 110.0 * (s.number % 4) : s.between(0, 150);
      s.work("rerank", 100);
      s.now = std::max(s.now, 450.0);
      answer(s);
    });
    return doubts("while rerank runs");
  };
  EXPECT_TRUE(in_bursts(true));
  EXPECT_FALSE(in_bursts(false));
}

TEST_F(Application, DoesNotTakeANoticeBeforeTheModelsCallForTheAnswer) {
  traces::TraceSet set = simulate([&](Script& s) {
    s.work("search", 1000);
    answer(s);
  });
  for (traces::Trace& trace : set.traces) trace.spans[0].call.first_token = 5;
  EXPECT_EQ(judge(set, "ttft.p95=300ms").target_met, std::nullopt);
  EXPECT_TRUE(doubts("before the model is called"));
}

TEST_F(Application, DoubtsAStageThatLeadsOnlyAmongManySmallOnes) {
  judge([&](Script& s) {
    for (const char* name : {"a", "b", "c", "d", "e"}) s.work(name, 200);
    s.call(model, "answer", s.about(200), s.about(50));
  });
  EXPECT_EQ(result.diagnosis.cause, Cause::application);
  EXPECT_TRUE(doubts("largest single cost is decode in answer"));
}

TEST_F(Application, DrawsTheCostliestSpansOfALargeTrace) {
  judge(
      [&](Script& s) {
        for (int i = 0; i < 200; ++i)
          s.span("step", SpanKind::chain,
                 [&] { s.work(i == 150 ? "slow" : "quick", i == 150 ? 900 : 2, SpanKind::tool); });
      },
      "total.p95=300ms", {.requests = 5});
  const std::vector<DrawnSpan>& rows = result.slow_request.spans;
  EXPECT_EQ(rows.size() + result.slow_request.left_out, 401u);
  const auto slow = std::ranges::find(rows, "slow", &DrawnSpan::name);
  ASSERT_NE(slow, rows.end());
  EXPECT_EQ(slow->cause, Cause::application);
  EXPECT_EQ(std::prev(slow)->name, "step");
}

// Whatever a reader lets through must give finite figures, and no crash.
TEST_F(Application, TakesArbitraryTrees) {
  std::mt19937 random(7);
  const auto below = [&](int count) { return static_cast<int>(random() % static_cast<unsigned>(count)); };
  const auto maybe = [&](int count) { return below(3) > 0 ? std::optional(below(count)) : std::nullopt; };
  const std::array names = {"POST", "chat m", "a", "b", "x http send", "", "Engine.run"};
  for (int round = 0; round < 300; ++round) {
    traces::TraceSet set;
    const int scale = std::array{1, 10, 3000}[round % 3];
    for (int i = below(40); i >= 0; --i) {
      traces::Trace& trace =
          set.traces.emplace_back(traces::Trace{.started = 100.0 * static_cast<double>(set.traces.size())});
      double start = 0;
      for (int n = 0, count = 1 + below(round == 0 ? 400 : 9); n < count; ++n) {
        Span& span =
            trace.spans.emplace_back(Span{.name = n == 0 ? "root" : names[below(names.size())],
                                          .service = below(4) ? "" : "server",
                                          .kind = below(2) ? SpanKind::model : static_cast<SpanKind>(below(10)),
                                          .start = start,
                                          .end = start + below(n == 0 ? 4 * scale : scale),
                                          .parent = n == 0       ? -1
                                                    : round == 0 ? n - 1
                                                                 : below(n),
                                          .failed = below(20) == 0});
        if (below(20) == 0) span.http_status = 429;
        span.call = {.prompt_tokens = maybe(scale),
                     .cached_tokens = maybe(scale),
                     .output_tokens = maybe(scale),
                     .reasoning_tokens = maybe(scale),
                     .first_token = maybe(scale),
                     .queue = maybe(scale)};
        if (below(2))
          span.input = span.output =
              sketch_of(fmt::format("{} some words that are long enough for a prefix", below(4)));
        start += below(scale) / 2.0;
      }
    }
    const Diagnosis& diagnosis =
        judge(set, std::array{"total.p95=1ms,errors=90%", "ttft.p50=1ms,errors=90%", "ttfa.p100=1ms",
                              "tpot.p50=1ms,errors=90%", "errors=1%"}[round % 5]);
    double shares = 0;
    for (const Share& share : diagnosis.shares) shares += share.share;
    ASSERT_NEAR(shares, diagnosis.shares.empty() ? 0 : 1, 1e-9) << round;
    for (const Action& action : diagnosis.actions) {
      if (!action.predicted) continue;
      ASSERT_TRUE(action.predicted->low >= 0 && action.predicted->low <= action.predicted->ms &&
                  action.predicted->ms <= action.predicted->high && std::isfinite(action.predicted->high))
          << round << action.lever;
    }
    ASSERT_TRUE(to_json(result).is_object());
  }
}

}  // namespace
}  // namespace miser::isolate::simulated
