#include "engine/model/fields.h"

#include <algorithm>
#include <cmath>

#include "core/base/json.h"

namespace miser::model {
namespace {

std::string dotted(const std::vector<std::string>& sections, std::string_view key) {
  std::string name;
  for (const std::string& section : sections) name += section + ".";
  return name.append(key);
}

Json gguf_value(const weights::GgufMetadata& metadata, std::string_view key) {
  if (!metadata.has(key)) return nullptr;
  if (const auto value = metadata.flag(key); value.ok()) return *value;
  if (const auto value = metadata.integer(key); value.ok()) return *value;
  if (const auto value = metadata.number(key); value.ok()) return *value;
  if (const auto value = metadata.text(key); value.ok()) return *value;
  if (const auto value = metadata.integers(key); value.ok()) return *value;
  return Json::array({"..."});
}

}  // namespace

struct Fields::File {
  std::string path;
  Json root;
  const weights::GgufMetadata* gguf = nullptr;
  Status status;
};

struct Fields::Value {
  Json json;  // null if absent
};

Result<Fields> Fields::from_json_file(const std::string& path) {
  MISER_ASSIGN(Json root, base::read_json_file(path));
  if (!root.is_object()) return invalid("{} must hold a JSON object, not {}", path, base::excerpt(root));
  Fields fields;
  fields.file_ = std::make_shared<File>(File{path, std::move(root)});
  return fields;
}

Fields::Fields(const weights::GgufMetadata& metadata, std::string path)
    : file_(std::make_shared<File>(File{std::move(path), nullptr, &metadata})) {}

Fields::Value Fields::find(std::string_view key) const {
  if (file_->gguf) return {gguf_value(*file_->gguf, dotted(sections_, key))};
  const Json* node = &file_->root;
  for (const std::string& section : sections_) node = node ? base::member(*node, section) : nullptr;
  if (node && !key.empty()) node = base::member(*node, key);
  return {node ? *node : Json()};
}

Fields Fields::section(std::string_view key) {
  if (!file_->gguf && has(key) && !find(key).json.is_object()) mismatch(key, "an object");
  Fields inner = *this;
  inner.sections_.emplace_back(key);
  return inner;
}

bool Fields::has(std::string_view key) const { return !find(key).json.is_null(); }

bool Fields::is_null(std::string_view key) const { return !has(key) && find("").json.contains(key); }

bool Fields::is_empty() const { return find("").json.empty(); }

bool Fields::is_list(std::string_view key) const { return find(key).json.is_array(); }

std::vector<std::string> Fields::keys() const {
  const Json section = find("").json;
  std::vector<std::string> names;
  for (auto member = section.begin(); section.is_object() && member != section.end(); ++member)
    names.push_back(member.key());
  return names;
}

bool Fields::flag(std::string_view key, bool absent) {
  const Json value = find(key).json;
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_null()) mismatch(key, "true or false");
  return absent;
}

int Fields::integer(std::string_view key, int low, int high, std::optional<int> absent) {
  const Json value = find(key).json;
  if (value.is_null() && absent) return *absent;
  const double given = value.is_number() ? value.get<double>() : NAN;
  if (given >= low && given <= high && given == std::floor(given)) return static_cast<int>(given);
  mismatch(key, fmt::format("a whole number from {} to {}", low, high));
  return low;
}

double Fields::number(std::string_view key, double low, double high, std::optional<double> absent) {
  const Json value = find(key).json;
  if (value.is_null() && absent) return *absent;
  const double given = value.is_number() ? value.get<double>() : NAN;
  if (given >= low && given <= high) return given;
  mismatch(key, fmt::format("a number from {} to {}", low, high));
  return high;
}

std::string Fields::text(std::string_view key, std::optional<std::string_view> absent) {
  const Json value = find(key).json;
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_null() || !absent) mismatch(key, "a string");
  return std::string(absent.value_or(""));
}

std::vector<std::string> Fields::texts(std::string_view key) {
  const Json value = find(key).json;
  if (value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_string))) {
    return value.get<std::vector<std::string>>();
  }
  mismatch(key, "a list of strings");
  return {};
}

std::vector<float> Fields::numbers(std::string_view key, size_t count, double low, double high) {
  const Json value = find(key).json;
  const auto fits = [&](const Json& item) { return item.is_number() && item >= low && item <= high; };
  if (value.is_array() && value.size() == count && std::all_of(value.begin(), value.end(), fits))
    return value.get<std::vector<float>>();
  mismatch(key, fmt::format("a list of {} numbers from {} to {}", count, low, high));
  return {};
}

std::vector<int64_t> Fields::integers(std::string_view key) {
  const Json value = find(key).json;
  std::vector<int64_t> items;
  for (const Json& item : value) {  // null has no items, and a scalar has itself
    if (value.is_object() || !item.is_number_integer()) {
      mismatch(key, "a whole number or a list of them");
      return {};
    }
    items.push_back(item.get<int64_t>());
  }
  return items;
}

void Fields::mismatch(std::string_view key, std::string_view expected) {
  refuse(key, has(key) ? fmt::format("must be {}, not {}", expected, base::excerpt(find(key).json)) : "is missing");
}

void Fields::refuse(std::string_view key, std::string_view reason) {
  if (file_->status.ok()) file_->status = invalid("{}: {} {}", file_->path, dotted(sections_, key), reason);
}

Status Fields::status() const { return file_->status; }

}  // namespace miser::model
