#pragma once

#include <vector>

#include "engine/text/jinja/lexer.h"
#include "engine/text/jinja/syntax.h"

namespace miser::text::jinja {

Program parse_program(std::vector<Token> tokens);

}  // namespace miser::text::jinja
