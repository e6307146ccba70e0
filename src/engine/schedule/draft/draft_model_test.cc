#include <numeric>

#include "engine/schedule/test_rig.h"

namespace miser::schedule {
namespace {

// The fake model then samples from its position and its last few tokens, so an excerpt is enough to draft it.
api::ExecutorLimits windowed_limits(int context = roomy_limits().context) {
  api::ExecutorLimits limits = roomy_limits();
  limits.context = context;
  limits.page_groups[0].window = 20;
  return limits;
}

// Returns the rows that the draft model ran.
int draft_rows_for(Rig& rig, const Job& asked) {
  rig.draft_executor->rows = 0;
  const Rig::Record& record = rig.add(asked, Tokens());
  rig.finish_and_check();
  const Seconds plain = asked.max_tokens * true_time(StepShape::decodes(1, std::ssize(asked.prompt)));
  EXPECT_LT(record.times.back() - record.times.front(), 0.5 * plain) << "the drafts did not stand";
  return rig.draft_executor->rows;
}

TEST(DraftModel, ReadsAnExcerptOfAPromptThatTheReplyCannotRepay) {
  Rig rig(windowed_limits());
  rig.use_draft_model(windowed_limits(), 0.1);
  EXPECT_LT(draft_rows_for(rig, endless(2000, 150)), 400);
  EXPECT_GT(draft_rows_for(rig, endless(1000, 3000)), 1000 + 2800);
}

TEST(DraftModel, GoesOnFromAWholeTextThatItHasCached) {
  Rig rig;
  rig.use_draft_model(roomy_limits(), 0.1);
  Job asked = endless(2000, 2100);
  draft_rows_for(rig, asked);
  asked.max_tokens = 100;
  asked.prompt.push_back(7);
  EXPECT_LT(draft_rows_for(rig, asked), 200);
}

TEST(DraftModel, DraftsBeyondItsOwnContextFromExcerpts) {
  Rig rig(windowed_limits());
  rig.use_draft_model(windowed_limits(400), 0.05);
  EXPECT_GT(draft_rows_for(rig, endless(500, 1000)), 1000);
  EXPECT_GT(draft_rows_for(rig, endless(10, 1000)), 1000);
}

TEST(DraftModel, GivesOnlyItsOwnExecutorAShortlist) {
  Rig rig;
  rig.use_draft_model(roomy_limits(), 0.1);
  Job asked = endless(20, 100);
  asked.sampling.temperature = 0;
  draft_rows_for(rig, asked);
  EXPECT_GT(rig.draft_executor->shortlists, 0);
  EXPECT_EQ(rig.executor.shortlists, 0);
}

constexpr int kVocabulary = 6000;

bool has(const Shortlist& list, api::TokenId token) { return (list.mask()[token / 64] >> token % 64 & 1) != 0; }

TEST(Shortlist, HasTheFrequentTokensTheSequencesOwnAndThoseThatItsBiasFavours) {
  Shortlist list(kVocabulary, {.temperature = 0, .logit_bias = {{3000, 5}, {3001, -5}}}, Tokens{4000, 5999});
  list.add_reply(Tokens{1, 5000});
  for (const api::TokenId token : {0, 1900, 3000, 4000, 5000, 5999}) EXPECT_TRUE(has(list, token)) << token;
  for (const api::TokenId token : {2100, 3001, 4001, 5998}) EXPECT_FALSE(has(list, token)) << token;
}

TEST(Shortlist, GivesWayToTheWholeHeadWhileAReplyIsOfRareTokens) {
  Shortlist list(kVocabulary, {.temperature = 0}, Tokens{1});
  Tokens rare(5);
  std::iota(rare.begin(), rare.end(), 4000);
  list.add_reply(rare);
  EXPECT_EQ(list.mask(), nullptr);
  for (int i = 0; i < 5; ++i) list.add_reply(rare);
  EXPECT_NE(list.mask(), nullptr);
}

TEST(Shortlist, IsNotUsedAboveTemperatureZero) {
  Shortlist list(kVocabulary, {.temperature = 0.7F}, Tokens{1});
  list.add_reply(Tokens{2});
  EXPECT_EQ(list.mask(), nullptr);
}

}  // namespace
}  // namespace miser::schedule
