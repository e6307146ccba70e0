#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/json.h"

namespace miser::measure {

// Lower case, without spaces or marks: "Request tokens", "RequestTokens" and "request_tokens" are one name.
std::string plain_name(std::string_view name);

// One member of a JSON object, or one cell of a row. Errors name it as the file does.
struct Field {
  std::string_view name;
  const Json* value = nullptr;

  explicit operator bool() const { return value != nullptr; }
  Error must_be(std::string_view what) const;

  Result<std::string> text() const;  // empty if it is absent
  // A number, or a string that spells one.
  std::optional<double> number() const;
  // A whole number up to kMaxPlannedTokens; 0 if it is absent.
  Result<int> tokens() const;
  // A date and time as in ISO 8601, or a number in units of `unit_ms`, as whole microseconds.
  Result<int64_t> moment(double unit_ms) const;
};

// The members of an object, which must outlive it, by their plain names. Null counts as absent.
class Fields {
 public:
  using Names = std::initializer_list<std::string_view>;

  explicit Fields(const Json& object);

  // The first of the plain `names` that it has.
  Field find(Names names) const;

 private:
  std::vector<std::pair<std::string, Field>> fields_;
};

}  // namespace miser::measure
