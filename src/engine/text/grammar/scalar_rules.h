#pragma once

#include <map>
#include <optional>

#include "engine/text/grammar/numbers.h"
#include "engine/text/grammar/string_rule.h"
#include "engine/text/grammar/subschema.h"

namespace miser::text::grammar {

// The tightest of a clause's bounds on a count.
Range counts_in(const Clause& clause, std::string_view least, std::string_view most);

// What a clause asks of numbers and strings.
class ScalarRules {
 public:
  ScalarRules(SchemaReader& reader, Work& work) : reader_(reader), work_(work) {}

  NumberRule number(const Clause& clause);
  // Narrows `characters`, if given. Nothing if the work is used up.
  std::optional<StringRule> string(const Clause& clause, std::optional<Dfa> characters = std::nullopt,
                                   StringRule::Spelling spelling = StringRule::Spelling::json);
  // nullptr after a complaint.
  const Dfa* pattern(const Subschema& schema, std::string_view keyword, const std::string& source);

 private:
  SchemaReader& reader_;
  Work& work_;
  std::map<std::string, Result<Dfa>> patterns_;
};

}  // namespace miser::text::grammar
