#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/base/json.h"
#include "engine/text/grammar/work.h"

namespace miser::text::grammar {

// A set of JSON's types, as bits. A number is an integer or a fraction.
enum Types : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kNumber = kInteger | kFraction,
  kAnyType = 127,
};

unsigned type_of(const Json& value);

// A schema within a schema.
struct Subschema {
  int id = 0;
  const Json* json = nullptr;
  const Subschema* parent = nullptr;
  std::string step;                                  // from the parent, such as "properties.city"
  std::map<std::string_view, const Json*> keywords;  // those that are known and well formed
  unsigned types = kAnyType;                         // that it admits
  unsigned hints = 0;                                // the types that its keywords speak of

  const Json* get(std::string_view keyword) const;
};

// Subschemas that must all hold. In a Clause, whatever they refer to or combine has been spelled out.
using Conjunction = std::vector<const Subschema*>;
using Clause = std::vector<const Subschema*>;

unsigned types_of(const Clause& clause);
// What `const` and `enum` leave, if the clause has either.
std::optional<std::vector<const Json*>> values_of(const Clause& clause);

// Reads one JSON Schema. What it cannot hold a value to becomes a complaint, and reading goes on without it.
class SchemaReader {
 public:
  // `path` is the schema's place in the request. All must outlive the reader.
  SchemaReader(const Json& root, std::string path, Work& work);

  const Subschema& root() const { return *root_; }
  const Subschema& child(const Subschema& parent, std::string step, const Json& json);
  const Json* property(const Subschema& schema, const std::string& name);

  // A value satisfies `all` if it satisfies any of these.
  std::vector<Clause> alternatives(const Conjunction& all);

  // The message reads on from the keyword's path.
  void complain(const Subschema& schema, std::string_view keyword, std::string_view message);
  const std::vector<Error>& complaints() const { return complaints_; }

 private:
  struct Fork {
    const Subschema* owner;
    std::string_view keyword;
  };

  void read_keywords(Subschema& schema);
  const Subschema* target_of(const Subschema& schema);
  const Subschema* find_anchor(const Subschema& schema, std::string_view name);
  Conjunction branches(const Subschema& schema, std::string_view keyword);
  void spell_out(Conjunction open, Clause clause, std::vector<Fork> forks, int depth, std::vector<Clause>& out);
  void check_apart(const Subschema& owner, int depth);
  bool are_apart(const Clause& a, const Clause& b);
  Clause property_in(const Clause& clause, const std::string& name);

  Work& work_;
  std::unordered_map<const Json*, Subschema> schemas_;
  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
  std::set<int> checked_apart_;
  std::vector<Error> complaints_;
  const Subschema* root_;
};

}  // namespace miser::text::grammar
