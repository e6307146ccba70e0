#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/text/grammar/grammar.h"
#include "engine/text/grammar/notation.h"

namespace miser::text::grammar {

// Adds the values that satisfy schemas to a grammar, as laid_out() writes them and with properties in their schema's
// order. In the bare notation they are in the alphabet's, as Gemma's template has them.
// Every text that it admits is valid, but not every valid text is admitted.
class SchemaCompiler {
 public:
  struct Compiled {
    NodeId node = 0;
    std::vector<Error> complaints;   // about what the node does not enforce
    ParameterTypes parameter_types;  // in the notation `tags`, which only objects have
  };

  // Both must outlive this.
  SchemaCompiler(Grammar& grammar, Work& work) : grammar_(grammar), work_(work) {}

  // Of the schema's values, those of the given types. If the work is used up, the node is of no use.
  Compiled add(const Json& schema, std::string path, unsigned types = kAnyType, Notation notation = Notation::json);

 private:
  class Values;

  Grammar& grammar_;
  Work& work_;
  std::map<std::string, NodeId> shared_;  // numbers by their rule, and fixed texts by themselves
};

}  // namespace miser::text::grammar
