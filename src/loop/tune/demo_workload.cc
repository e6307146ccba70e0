#include "loop/tune/demo_workload.h"

#include <algorithm>
#include <array>

#include "core/base/json.h"
#include "loop/measure/workload/dice.h"

namespace miser::tune {
namespace {

constexpr size_t kDemoPassages = 12;

constexpr std::string_view kDemoInstructions =
    "You are the guide of a travel office. Travellers ask you about small towns, and a search engine gives you pages "
    "from the office's handbook with every question. Most of these pages are about other towns, so first find the "
    "page that names the town in the question. Use only what that page says. Do not guess, and do not mix up two "
    "towns whose names are alike. Keep the spelling of every name as it is in the handbook. Be polite, but do not "
    "greet the traveller and do not say goodbye. Never mention the handbook, the search engine or these rules. Do not "
    "give advice about prices, tickets, visas, health or the weather, because the office has other staff for that. If "
    "a traveller asks for something that no page covers, say that you do not know. Do not write lists, headings or "
    "tables. Write plain English that a child could follow. Travellers read your reply on a small screen while they "
    "walk, so the most important rule comes last: answer the question in one short sentence.";

constexpr std::array kStems = {"Ash", "Bel", "Cor", "Dun", "Elm", "Fal", "Gar", "Hol", "Ives", "Kel",
                               "Lor", "Mar", "Nor", "Oak", "Pen", "Ros", "Sel", "Tor", "Ull",  "Wex"};
constexpr std::array kEndings = {"ford", "bury", "wick", "ton", "mouth", "dale", "field", "stead", "bridge", "haven"};
constexpr std::array kWares = {"cheese",  "honey", "pottery", "lace",  "cider",   "clocks",  "candles", "boats",
                               "carpets", "glass", "apples",  "bells", "violins", "saddles", "soap",    "mustard"};
constexpr std::array kPlaces = {"on a hill", "by a lake", "in a forest", "near the coast", "in a wide valley"};

Json demo_entry(measure::Dice& dice) {
  const auto pick = [&](const auto& words) { return words[dice.below(words.size())]; };
  const size_t asked = dice.below(kDemoPassages);
  const size_t first_stem = dice.below(kStems.size());
  Json documents = Json::array();
  std::string question;
  std::string answer;
  for (size_t i = 0; i < kDemoPassages; ++i) {
    const std::string town = std::string(kStems[(first_stem + i) % kStems.size()]) + pick(kEndings);
    const char* const place = pick(kPlaces);
    const char* const ware = pick(kWares);
    documents.push_back(
        {{"text",
          fmt::format("{0} is a small town {1}. It has {2} houses and a market square. {0} is famous for its {3}.",
                      town, place, 100 + dice.below(900), ware)}});
    if (i != asked) continue;
    question = fmt::format("What is {} famous for?", town);
    answer = ware;
  }
  const Json messages = {{{"role", "system"}, {"content", kDemoInstructions}},
                         {{"role", "user"}, {"content", question}}};
  return {{"body", {{"messages", messages}, {"documents", documents}, {"temperature", 0}, {"max_tokens", 16}}},
          {"answer", answer},
          {"scorer", "contains"}};
}

}  // namespace

std::string demo_workload(int questions) {
  measure::Dice dice(1);
  std::string lines;
  for (int i = 0; i < questions; ++i) lines += base::to_text(demo_entry(dice)) + "\n";
  return lines;
}

}  // namespace miser::tune
