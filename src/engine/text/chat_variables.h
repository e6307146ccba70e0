#pragma once

#include "core/api/request.h"
#include "engine/text/chat_template.h"
#include "engine/text/jinja/value.h"

// A conversation as the variables of a template.
namespace miser::text {

// What a template can do with instructions: system and developer messages.
struct InstructionRules {
  bool developer_role = true;   // if not, developer becomes system
  bool several_leading = true;  // if not, the leading ones merge
  bool drops_later = false;     // if so, later ones move to the front
  bool drops_all = false;
};

// The ways to show a message's missing content. Templates differ in which they can take.
enum class Blank {
  absent,  // as transformers does
  null,
  empty,  // also for a tool's missing description
};

bool is_instruction(const Json& message);

// Whether the choice of Blank makes a difference.
bool has_blanks(const api::Chat& chat);

void set_chat_variables(const api::Chat& chat, const SpecialTokens& tokens, const InstructionRules& rules, Blank blank,
                        jinja::Dict& variables);

}  // namespace miser::text
