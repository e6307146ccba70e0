#include "engine/text/grammar/subschema.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"
#include "engine/text/grammar/keywords.h"

namespace miser::text::grammar {
namespace {

constexpr int kDeepestFork = 64;
constexpr size_t kMostComplaints = 16;
constexpr size_t kLongestPath = 400;

// Of a JSON pointer within a URI.
std::string unescaped(std::string_view step) {
  std::string bytes;
  for (size_t i = 0; i < step.size(); ++i) {
    const std::string_view code = step.substr(i + 1, 2);
    uint8_t byte = step[i];
    if (byte == '%' && std::from_chars(code.begin(), code.end(), byte, 16).ptr == code.end()) i += code.size();
    bytes += static_cast<char>(byte);
  }
  for (size_t at = 0; (at = bytes.find('~', at)) != std::string::npos; ++at) {
    bytes.replace(at, 2, bytes[at + 1] == '1' ? "/" : "~");
  }
  return bytes;
}

bool admits_nothing(const Clause& clause) {
  const auto values = values_of(clause);
  return types_of(clause) == 0 || (values && values->empty());
}

Clause joined(Clause first, const Clause& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

unsigned type_of(const Json& value) {
  if (value.is_number()) return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_null() ? kNull : kBoolean;
}

const Json* Subschema::get(std::string_view keyword) const {
  const auto found = keywords.find(keyword);
  return found == keywords.end() ? nullptr : found->second;
}

unsigned types_of(const Clause& clause) {
  unsigned types = kAnyType;
  for (const Subschema* schema : clause) types &= schema->types;
  return types;
}

std::optional<std::vector<const Json*>> values_of(const Clause& clause) {
  std::optional<std::vector<const Json*>> values;
  const auto narrow = [&](std::span<const Json> listed) {
    if (!values) {
      values.emplace(listed.size());
      std::ranges::transform(listed, values->begin(), [](const Json& value) { return &value; });
      return;
    }
    const std::set<nlohmann::json> unordered(listed.begin(), listed.end());
    std::erase_if(*values, [&](const Json* value) { return !unordered.contains(nlohmann::json(*value)); });
  };
  for (const Subschema* schema : clause) {
    if (const Json* only = schema->get("const")) narrow({only, 1});
    if (const Json* listed = schema->get("enum")) narrow(listed->get_ref<const Json::array_t&>());
  }
  if (values)
    std::erase_if(*values, [types = types_of(clause)](const Json* value) { return (type_of(*value) & types) == 0; });
  return values;
}

SchemaReader::SchemaReader(const Json& root, std::string path, Work& work) : work_(work) {
  Subschema& schema = schemas_[&root] = {.json = &root, .step = std::move(path)};
  root_ = &schema;
  read_keywords(schema);
}

const Subschema& SchemaReader::child(const Subschema& parent, std::string step, const Json& json) {
  const auto [entry, is_new] = schemas_.try_emplace(&json);
  if (is_new) read_keywords(entry->second = {static_cast<int>(schemas_.size()), &json, &parent, std::move(step)});
  return entry->second;
}

void SchemaReader::read_keywords(Subschema& schema) {
  const Json& json = *schema.json;
  work_.spend(8 + 2 * static_cast<int64_t>(json.size()));
  if (json == false) schema.types = 0;
  if (json.is_boolean()) return;
  if (!json.is_object()) return complain(schema, "", fmt::format("must be a schema, not {}", base::excerpt(json)));
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
    if (value.is_null() && name != "const") continue;
    if (const auto complaint = enter_keyword(name, value, schema)) complain(schema, name, *complaint);
  }
}

const Json* SchemaReader::property(const Subschema& schema, const std::string& name) {
  const Json* const properties = schema.get("properties");
  if (properties == nullptr) return nullptr;
  auto& index = members_[properties];
  if (index.empty()) {
    for (const auto& [key, value] : properties->get_ref<const Json::object_t&>()) index.emplace(key, &value);
  }
  const auto found = index.find(name);
  return found == index.end() ? nullptr : found->second;
}

void SchemaReader::complain(const Subschema& schema, std::string_view keyword, std::string_view message) {
  if (complaints_.size() == kMostComplaints) return;
  std::string path(keyword);
  for (const Subschema* at = &schema; at != nullptr; at = at->parent)
    path = at->step + (path.empty() ? "" : ".") + path;
  Error error = invalid_field(path.substr(0, kLongestPath), "{}", message);
  error.code = "unsupported_schema";
  if (std::ranges::count(complaints_, error.message, &Error::message) == 0) complaints_.push_back(std::move(error));
}

const Subschema* SchemaReader::target_of(const Subschema& schema) {
  const Json* const reference = schema.get("$ref");
  if (reference == nullptr) return nullptr;
  const auto fail = [&](std::string_view reason) {
    complain(schema, "$ref", fmt::format("is {}, which {}", base::excerpt(*reference), reason));
    return nullptr;
  };
  const std::string_view uri = reference->get_ref<const std::string&>();
  const std::string_view document = uri.substr(0, uri.find('#'));
  const Json* const own_id = base::member(*root_->json, "$id");
  if (!document.empty() && (own_id == nullptr || *own_id != document)) return fail("is outside this schema");
  std::string_view pointer = uri.substr(std::min(document.size() + 1, uri.size()));
  if (!pointer.empty() && !pointer.starts_with('/')) {
    const Subschema* const anchored = find_anchor(*root_, pointer);
    return anchored != nullptr ? anchored : fail("is the anchor of nothing in $defs");
  }
  const Json* target = root_->json;
  std::vector<std::string> steps;
  while (!pointer.empty()) {
    const size_t end = std::min(pointer.find('/', 1), pointer.size());
    const std::string& step = steps.emplace_back(unescaped(pointer.substr(1, end - 1)));
    pointer.remove_prefix(end);
    work_.spend(1 + static_cast<int64_t>(target->size()) / 16);
    const size_t index = base::parse_number<size_t>(step).value_or(target->size());
    target = target->is_array() && index < target->size() ? &(*target)[index] : base::member(*target, step);
    if (target == nullptr) return fail("does not exist");
    if (const Json* id = base::member(*target, "$id"); id != nullptr && id->is_string())
      return fail("is within another $id");
  }
  return &child(*root_, base::join(steps, "."), *target);
}

const Subschema* SchemaReader::find_anchor(const Subschema& schema, std::string_view name) {
  const Json* const definitions = base::member(*schema.json, "$defs");
  if (definitions == nullptr || !definitions->is_object()) return nullptr;
  for (const auto& [key, json] : definitions->get_ref<const Json::object_t&>()) {
    const Json* const anchor = base::member(json, "$anchor");
    if (work_.spend(1) && anchor != nullptr && *anchor == name) return &child(schema, "$defs." + key, json);
  }
  return nullptr;
}

Conjunction SchemaReader::branches(const Subschema& schema, std::string_view keyword) {
  Conjunction all;
  if (const Json* listed = schema.get(keyword)) {
    for (const Json& json : *listed) all.push_back(&child(schema, fmt::format("{}[{}]", keyword, all.size()), json));
  }
  work_.spend(std::ssize(all));
  return all;
}

std::vector<Clause> SchemaReader::alternatives(const Conjunction& all) {
  std::vector<Clause> clauses;
  spell_out(all, {}, {}, 0, clauses);
  return clauses;
}

void SchemaReader::spell_out(Conjunction open, Clause clause, std::vector<Fork> forks, int depth,
                             std::vector<Clause>& out) {
  for (size_t i = 0; i < open.size() && work_.spend(4 + std::ssize(clause) / 8); ++i) {
    const Subschema& schema = *open[i];
    if (std::ranges::count(clause, &schema) > 0) continue;
    clause.push_back(&schema);
    if (const Subschema* target = target_of(schema)) open.push_back(target);
    open = joined(std::move(open), branches(schema, "allOf"));
    for (const std::string_view keyword : {"anyOf", "oneOf"}) {
      if (schema.get(keyword) != nullptr) forks.push_back({&schema, keyword});
    }
  }
  if (work_.used_up() || types_of(clause) == 0) return;
  if (forks.empty()) return out.push_back(std::move(clause));
  const auto [owner, keyword] = forks.back();
  forks.pop_back();
  if (depth >= kDeepestFork) return complain(*owner, keyword, fmt::format("is within {} others", kDeepestFork));
  if (keyword == "oneOf") check_apart(*owner, depth);
  for (const Subschema* branch : branches(*owner, keyword)) spell_out({branch}, clause, forks, depth + 1, out);
}

// oneOf is anyOf if no value can match two branches.
void SchemaReader::check_apart(const Subschema& owner, int depth) {
  if (!checked_apart_.insert(owner.id).second) return;
  std::vector<Clause> earlier;
  for (const Subschema* branch : branches(owner, "oneOf")) {
    std::vector<Clause> own;
    spell_out({branch}, {&owner}, {}, depth + 1, own);
    for (const Clause& clause : own) {
      const auto is_apart = [&](const Clause& other) { return !work_.spend(8) || are_apart(clause, other); };
      if (std::ranges::all_of(earlier, is_apart)) continue;
      return complain(owner, "oneOf", "has branches that differ neither in type nor in a required constant; use anyOf");
    }
    earlier.insert(earlier.end(), own.begin(), own.end());
  }
}

bool SchemaReader::are_apart(const Clause& a, const Clause& b) {
  const Clause both = joined(a, b);
  if (admits_nothing(both)) return true;
  if (types_of(both) != kObject) return false;
  for (const Subschema* schema : both) {
    const Json* const names = schema->get("required");
    if (names == nullptr) continue;
    const auto tells_apart = [&](const Json& name) {
      return work_.spend(8) && admits_nothing(property_in(both, name));
    };
    if (std::any_of(names->begin(), names->end(), tells_apart)) return true;
  }
  return false;
}

// Some of what must hold of the property.
Clause SchemaReader::property_in(const Clause& clause, const std::string& name) {
  Clause found;
  for (const Subschema* schema : clause) {
    const Json* const others =
        schema->get("patternProperties") == nullptr ? schema->get("additionalProperties") : nullptr;
    if (const Json* own = property(*schema, name)) {
      found.push_back(&child(*schema, "properties." + name, *own));
      if (const Subschema* target = target_of(*found.back())) found.push_back(target);
    } else if (others != nullptr) {
      found.push_back(&child(*schema, "additionalProperties", *others));
    }
  }
  return found;
}

}  // namespace miser::text::grammar
