#include "loop/measure/workload/columns.h"

#include <algorithm>
#include <array>

#include "core/base/words.h"

namespace miser::measure {
namespace {

constexpr std::array<std::string_view, 9> kRoleNames = {
    "prompt", "answer", "system", "context", "category", "max_tokens", "prompt_tokens", "output_tokens", "time"};
constexpr std::array<std::string_view, 7> kTimeFormNames = {"s", "ms", "us", "ns", "days", "dmy", "mdy"};

// Unlike a plain name, it keeps the letters of other scripts.
std::string without_spacing(std::string_view name) {
  std::string rest = base::lower_case(name);
  std::erase_if(rest, [](char c) { return c == ' ' || c == '_' || c == '-'; });
  return rest;
}

}  // namespace

std::string_view name_of(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

std::string plain_name(std::string_view name) {
  std::string plain = base::lower_case(name);
  std::erase_if(plain, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); });
  return plain;
}

std::span<const std::string_view> usual_names(Role role) {
  static const std::array<std::vector<std::string_view>, kRoleNames.size()> kNames = {{
      {"prompt",      "question",   "instruction",  "problem",    "query",        "text",      "textinput",
       "input",       "content",    "texts",        "userprompt", "userquestion", "userquery", "userinput",
       "usermessage", "prompttext", "questiontext", "inputtext",  "prompts",      "questions", "q"},
      // Beside a name that says so, `answer` is an earlier model's, as in Ragas's files.
      {"groundtruth",    "groundtruths", "expectedanswer", "expectedoutput",  "expectedresponse",
       "expectedresult", "expected",     "correctanswer",  "referenceanswer", "idealanswer",
       "goldanswer",     "rightanswer",  "ideal",          "answer",          "answers",
       "reference",      "target",       "completion",     "response",        "output"},
      {"system", "systemprompt", "systemmessage"},
      {"context", "contexts", "retrievedcontexts", "retrievalcontext", "documents", "passage", "passages"},
      {"category", "tag", "tags", "language", "lang"},
      {"maxcompletiontokens", "maxtokens", "maxoutputtokens"},
      {"inputlength", "contexttokens", "requesttokens", "numprefilltokens", "prompttokens", "inputtokens", "inputlen",
       "promptlen", "prompttokenscount", "inputtokenscount"},
      {"outputtokens", "outputlength", "outputlen", "generatedtokens", "responsetokens", "numdecodetokens",
       "completiontokens", "outputtokenscount", "completiontokenscount"},
      {"offsetms", "timestampms", "timestamp", "arrivedat", "arrivaltime", "time", "relativetimestamp", "starttime",
       "startedat", "createdat", "created", "datetime", "ts"},
  }};
  return kNames[static_cast<size_t>(role)];
}

Result<Columns> Columns::parse(const std::vector<std::string>& choices) {
  Columns columns;
  for (const std::string& choice : choices) {
    const size_t equals = choice.find('=');
    const std::string word = equals == std::string::npos ? "prompt" : plain_name(choice.substr(0, equals));
    const auto* const known = std::ranges::find(kRoleNames, word, plain_name);
    if (known == kRoleNames.end()) {
      return failure(ErrorKind::usage, "--column must be ROLE=NAME, with a role among {}, not \"{}\"",
                     base::join({kRoleNames.begin(), kRoleNames.end()}, ", "), choice);
    }
    const auto role = static_cast<Role>(known - kRoleNames.begin());
    std::string_view name = base::trimmed(std::string_view(choice).substr(equals + 1));
    if (const size_t colon = name.rfind(':'); role == Role::time && colon != std::string_view::npos) {
      if (const auto* form = std::ranges::find(kTimeFormNames, name.substr(colon + 1)); form != kTimeFormNames.end()) {
        columns.time_form = static_cast<TimeForm>(form - kTimeFormNames.begin());
        name = name.substr(0, colon);
      }
    }
    if (name.empty()) return failure(ErrorKind::usage, "--column needs a name after {}=", *known);
    if (!columns.named.emplace(role, name).second)
      return failure(ErrorKind::usage, "--column names two columns for the {}", *known);
  }
  return columns;
}

bool Columns::names(Role role, std::string_view column) const {
  const auto choice = named.find(role);
  return choice != named.end() && without_spacing(choice->second) == without_spacing(column);
}

}  // namespace miser::measure
