#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/text/jinja/builtins.h"
#include "engine/text/jinja/failure.h"
#include "engine/text/jinja/operators.h"
#include "engine/text/jinja/print.h"
#include "engine/text/jinja/value.h"

// A parsed template.
namespace miser::text::jinja {

// A variable's name, as an index into Program::names. The first few are the same in every program.
using Symbol = int;
inline constexpr Symbol kLoopSymbol = 0;
inline constexpr Symbol kCallerSymbol = 1;
inline constexpr Symbol kVarargsSymbol = 2;
inline constexpr Symbol kKwargsSymbol = 3;

struct Expression;
using ExpressionPtr = std::unique_ptr<Expression>;

struct Expression {
  // The comments list the operands.
  enum class Kind : char {
    constant,
    variable,
    captured,     // the text of the block that a filter applies to
    list,         // items
    tuple,        // items
    dict,         // keys and values in turn
    attribute,    // object
    item,         // object, key
    slice,        // object, start, stop, step
    negative,     // number
    positive,     // number
    logical_not,  // value
    logical_and,  // left, right
    logical_or,   // left, right
    operation,    // two or more, with an operator between each pair; more than two only in `a < b < c`
    conditional,  // value, condition, perhaps the alternative
    call,         // function, arguments
    filter,       // value, arguments
    test,         // value, arguments
    // Only among arguments, each with one operand:
    named,
    spread,        // *list
    spread_named,  // **dict
  };

  Kind kind = Kind::constant;
  int line = 0;
  int height = 1;
  Symbol symbol = 0;                 // of a variable
  Value value;                       // a constant, or the name of a variable, attribute, filter, test or argument
  const Builtin* builtin = nullptr;  // of a filter or test; null if it is unknown
  std::vector<Operator> operators;
  std::vector<ExpressionPtr> operands;
};

[[noreturn]] inline void fail_unknown(const Expression& call) {
  fail_at(call.line, "unknown {} {}", call.kind == Expression::Kind::filter ? "filter" : "test",
          quoted(call.value.as_str()));
}

struct Statement;
using Block = std::vector<Statement>;

struct Parameter {
  Symbol symbol = 0;
  ExpressionPtr preset;  // may be null
};

struct Macro {
  std::string name;
  std::vector<Parameter> parameters;
  // A macro accepts a caller or extra arguments only if its body mentions them.
  bool reads_caller = false;
  bool reads_varargs = false;
  bool reads_kwargs = false;
};

struct Statement {
  // The comments list the fields in use.
  enum class Kind : char {
    print,    // value
    choice,   // body: the branches, of which the first true one runs; otherwise
    branch,   // condition, body
    loop,     // target, value, perhaps condition, recursive, body, otherwise
    assign,   // target, value
    capture,  // body; value, which filters its text; the target to assign that to, or none to print it
    scope,    // otherwise: the assignments of `with`; body
    macro,    // target, macro, body
    call,     // value, which is a call; macro and body, which it gets as `caller`
    break_loop,
    continue_loop,
  };

  Kind kind = Kind::print;
  int line = 0;
  bool recursive = false;
  ExpressionPtr target;  // a variable, an attribute of a namespace, or a tuple of targets
  ExpressionPtr value;
  ExpressionPtr condition;
  std::unique_ptr<Macro> macro;
  Block body;
  Block otherwise;
};

struct Program {
  struct Name {
    std::string text;
    int reads = 0;  // places where an expression reads the variable
  };

  Block body;
  std::vector<Name> names;
};

}  // namespace miser::text::jinja
