#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/api/request.h"
#include "engine/text/grammar/grammar.h"
#include "engine/text/reply/reply_parser.h"

namespace miser::text {

struct ReplyGrammar {
  grammar::Grammar grammar;
  std::vector<std::string> warnings;  // what is not enforced of tools that are not strict
  decltype(ReplyOutline::parameter_types) parameter_types;
};

struct ReplySpec {
  const ReplyOutline& outline;
  const api::OutputRules& rules;
  const Json& tools;
  bool leading_space = false;  // may come first, and is not part of the text
};

// The grammar's Interrupt ends the reasoning.
Result<ReplyGrammar> compile_reply(const ReplySpec& spec);

}  // namespace miser::text
