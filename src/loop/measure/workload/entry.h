#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/field.h"
#include "loop/measure/workload/columns.h"
#include "loop/measure/workload/conversation.h"

namespace miser::measure {

// One JSON object or one table row of a workload file. Data sets name the same thing in many ways, so its members are
// looked up by their plain names. Errors use the file's own name.
class Entry {
 public:
  // `object` and `columns` must outlive this.
  Entry(const Json& object, Status& problem, const Columns* columns = nullptr);

  // The member with the first of the plain `names` that is present, unless --column gives it a role.
  Field find(std::initializer_list<std::string_view> names) const { return find_among(names); }
  // The member that --column names for the role, or else one with a usual name.
  Field find(Role role) const;
  // Like find(), but the member still counts as unread.
  Field peek(std::string_view name) const;
  bool is_named(Role role) const { return columns_ != nullptr && columns_->named.contains(role); }
  // Another object of the file, whose errors go to the same place.
  Entry nested(const Json& object) const;
  void reject(std::string_view message) const;

  // `remark` reads on from "3 entries, first on line 7, ".
  void remark(std::string_view remark) const;
  const std::vector<std::string>& remarks() const { return remarks_; }
  // The names of the members that find() has not given, but for ids.
  std::vector<std::string> unread() const;

 private:
  struct Member {
    std::string plain;
    const std::string* name;
    const Json* value;
    bool has_role = false;  // from --column
    mutable bool read = false;
  };

  Field find_among(std::span<const std::string_view> names) const;
  Field field_of(const Member& member) const;
  void add_nested_member(const Json& object, const std::string& path);

  Status* problem_;
  const Columns* columns_;
  const Entry* outer_ = nullptr;
  std::vector<Member> members_;
  mutable std::vector<std::string> remarks_;
};

// A table's cells are all text, and logs keep JSON in strings. Any other value stays as it is.
Field unpacked(const Field& field);
bool lists_messages(const Json& value);

// A table's cells are all text, so these also take a string that spells the value.
// A whole number up to kMaxPlannedTokens; 0 if it is absent.
int read_token_count(const Field& field);
// A list; empty after an error, which says that it must be `expected`.
Json read_list(const Field& field, std::string_view expected);

// Reads the prompt of one entry of a file, in any of the usual data sets' forms. Errors are recorded through the entry.

bool has_prompt(const Entry& entry);

// Whether it is one of Langfuse's observations, but no call of a model.
bool is_other_span(const Entry& entry);

// Without steps if the entry has nothing to ask, as some in ShareGPT's files have.
Script read_prompt_entry(const Entry& entry);

// A question about a passage, in SQuAD's form.
Script read_squad_question(const std::string& passage, const Entry& question);

}  // namespace miser::measure
