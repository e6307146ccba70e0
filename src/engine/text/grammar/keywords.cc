#include "engine/text/grammar/keywords.h"

#include <algorithm>

namespace miser::text::grammar {
namespace {

struct Form {
  std::string_view description;
  bool (*fits)(const Json& value);
};

constexpr Form kAnything = {"", [](const Json&) { return true; }};
constexpr Form kText = {"a string", [](const Json& value) { return value.is_string(); }};
constexpr Form kFigure = {"a number", [](const Json& value) { return value.is_number(); }};
constexpr Form kCount = {"a whole number", [](const Json& value) { return type_of(value) == kInteger && value >= 0; }};
constexpr Form kList = {"an array", [](const Json& value) { return value.is_array(); }};
constexpr Form kMembers = {"an object", [](const Json& value) { return value.is_object(); }};
constexpr Form kSchema = {"a schema", [](const Json& value) { return value.is_object() || value.is_boolean(); }};
constexpr Form kNames = {"an array of strings", [](const Json& value) {
                           return value.is_array() && std::all_of(value.begin(), value.end(), kText.fits);
                         }};

struct Keyword {
  std::string_view name;
  Form form;
  unsigned applies_to = 0;  // if not to every type
};

constexpr Keyword kKeywords[] = {
    {"$ref", kText},
    {"allOf", kList},
    {"anyOf", kList},
    {"oneOf", kList},
    {"enum", kList},
    {"const", kAnything},
    {"minimum", kFigure, kNumber},
    {"maximum", kFigure, kNumber},
    {"exclusiveMinimum", kFigure, kNumber},
    {"exclusiveMaximum", kFigure, kNumber},
    {"multipleOf", kFigure, kNumber},
    {"minLength", kCount, kString},
    {"maxLength", kCount, kString},
    {"pattern", kText, kString},
    {"format", kText, kString},
    {"items", kSchema, kArray},
    {"prefixItems", kList, kArray},
    {"minItems", kCount, kArray},
    {"maxItems", kCount, kArray},
    {"properties", kMembers, kObject},
    {"patternProperties", kMembers, kObject},
    {"additionalProperties", kSchema, kObject},
    {"propertyNames", kSchema, kObject},
    {"required", kNames, kObject},
    {"minProperties", kCount, kObject},
    {"maxProperties", kCount, kObject},
};

// They say nothing about which values are valid.
constexpr std::string_view kAnnotations[] = {"title",         "description",     "default",          "examples",
                                             "example",       "deprecated",      "readOnly",         "writeOnly",
                                             "$comment",      "$defs",           "definitions",      "$anchor",
                                             "discriminator", "contentEncoding", "contentMediaType", "contentSchema"};

std::optional<std::string> enter_types(const Json& value, Subschema& schema) {
  static const std::map<std::string, unsigned> kTypes = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  unsigned types = 0;
  for (const Json& name : value.is_array() ? value : Json::array({value})) {
    const auto found = kTypes.find(name.is_string() ? name.get<std::string>() : "");
    if (found == kTypes.end()) return fmt::format("is {}, which is no type of JSON Schema", base::excerpt(name));
    types |= found->second;
  }
  schema.types &= types;
  schema.keywords["type"] = &value;
  return std::nullopt;
}

bool changes_nothing(std::string_view name, const Json& value, const Subschema& schema) {
  if (name == "$id") return schema.parent == nullptr;
  if (name == "$schema") return value.dump().find("//json-schema.org/") != std::string::npos;
  if (name == "uniqueItems" || name == "nullable" || name == "not") return value == false;
  return name.starts_with("x-") || std::ranges::count(kAnnotations, name) > 0;
}

}  // namespace

std::optional<std::string> enter_keyword(std::string_view name, const Json& value, Subschema& schema) {
  if (name == "type") return enter_types(value, schema);
  if (changes_nothing(name, value, schema)) return std::nullopt;
  if (name == "not" && (value == true || value == Json::object())) {
    schema.types = 0;
    return std::nullopt;
  }
  const Keyword* const keyword = std::ranges::find(kKeywords, name, &Keyword::name);
  if (keyword == std::end(kKeywords)) return "is a keyword that miser cannot enforce";
  if (!keyword->form.fits(value))
    return fmt::format("must be {}, not {}", keyword->form.description, base::excerpt(value));
  schema.keywords[keyword->name] = &value;
  schema.hints |= keyword->applies_to;
  return std::nullopt;
}

}  // namespace miser::text::grammar
