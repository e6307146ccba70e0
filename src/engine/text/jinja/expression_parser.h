#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/text/jinja/syntax.h"
#include "engine/text/jinja/token_stream.h"

namespace miser::text::jinja {

// Recursive descent, with jinja2's precedence.
class ExpressionParser {
 public:
  ExpressionParser(TokenStream& tokens, std::vector<Program::Name>& names);

  // Without `conditional`, an `if` that follows is left for the statement.
  ExpressionPtr expression(bool conditional = true);
  ExpressionPtr bare_tuple(bool conditional = true);  // `a` or `a, b`
  ExpressionPtr target();                             // of an assignment
  ExpressionPtr variable();                           // a name that is not being read
  ExpressionPtr block_filters(bool begins_with_name);
  ExpressionPtr constant(Value value) const;

  // jinja2 reports an unknown filter or test at once, unless it is under a condition and so may never run.
  size_t unknown_count() const { return unknown_.size(); }
  void excuse_unknown(size_t from);
  void report_unknown(size_t from) const;

 private:
  using Kind = Expression::Kind;

  ExpressionPtr node(Kind kind, ExpressionPtr first = nullptr, ExpressionPtr second = nullptr) const;
  Symbol intern(const std::string& name);
  ExpressionPtr logical(Kind kind);
  ExpressionPtr negation();
  ExpressionPtr operation(int level);
  ExpressionPtr unary();
  ExpressionPtr primary();
  ExpressionPtr number();
  ExpressionPtr collection(Kind kind, std::string_view closer);
  ExpressionPtr postfix(ExpressionPtr object);
  ExpressionPtr subscript(ExpressionPtr object);
  ExpressionPtr filters_and_tests(ExpressionPtr value);
  ExpressionPtr builtin(Kind kind, ExpressionPtr value);
  bool at_bare_argument() const;
  ExpressionPtr with_arguments(ExpressionPtr call);

  TokenStream& tokens_;
  std::vector<Program::Name>& names_;
  std::map<std::string, Symbol> symbols_;
  std::vector<const Expression*> unknown_;
};

}  // namespace miser::text::jinja
