#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/text/grammar/grammar.h"
#include "engine/text/grammar/subschema.h"

namespace miser::text::grammar {

// On one line, with a space after each colon and comma.
std::string laid_out(const Json& value);

// Adds the JSON that satisfies schemas to a grammar, laid out like that and with properties in their schema's order.
// Every text that it admits is valid, but not every valid text is admitted.
class SchemaCompiler {
 public:
  struct Compiled {
    NodeId node = 0;
    std::vector<Error> complaints;  // about what the node does not enforce
  };

  // Both must outlive this.
  SchemaCompiler(Grammar& grammar, Work& work) : grammar_(grammar), work_(work) {}

  // Of the schema's values, those of the given types. If the work is used up, the node is of no use.
  Compiled add(const Json& schema, std::string path, unsigned types = kAnyType);

 private:
  class Values;

  Grammar& grammar_;
  Work& work_;
  std::map<std::string, NodeId> shared_;  // numbers, strings and punctuation, by a description
};

}  // namespace miser::text::grammar
