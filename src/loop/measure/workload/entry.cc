#include "loop/measure/workload/entry.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <optional>
#include <utility>

#include "core/base/words.h"
#include "loop/measure/workload/arrivals.h"
#include "loop/measure/workload/logged_requests.h"
#include "loop/measure/workload/options.h"

namespace miser::measure {

Entry::Entry(const Json& object, Status& problem, const Columns* columns) : problem_(&problem), columns_(columns) {
  if (!object.is_object()) return;
  for (const auto& member : object.get_ref<const Json::object_t&>()) {
    if (member.second.is_null()) continue;
    const auto is_choice = [&](const auto& choice) { return columns->names(choice.first, member.first); };
    members_.push_back({plain_name(member.first), &member.first, &member.second,
                        columns && std::ranges::any_of(columns->named, is_choice)});
  }
  if (columns == nullptr) return;
  for (const auto& choice : columns->named) {
    const auto is_chosen = [&](const Member& member) { return columns->names(choice.first, *member.name); };
    if (std::ranges::none_of(members_, is_chosen)) add_nested_member(object, choice.second);
  }
}

// `path` has dots between its steps, or is a JSON pointer.
void Entry::add_nested_member(const Json& object, const std::string& path) {
  const bool is_pointer = path.starts_with('/');
  std::vector<std::string> steps = base::split(path, is_pointer ? '/' : '.');
  const Json* value = &object;
  for (std::string& step : steps) {
    if (is_pointer) boost::algorithm::replace_all(step, "~1", "/");
    if (is_pointer) boost::algorithm::replace_all(step, "~0", "~");
    const size_t index = base::parse_number<size_t>(step).value_or(value->size());
    value = value->is_array() && index < value->size() ? &(*value)[index] : base::member(*value, step);
    if (value == nullptr || value->is_null()) return;
  }
  if (steps.empty()) return;
  for (const Member& member : members_) member.read |= *member.name == steps.front();
  members_.push_back({"", &path, value, true});
}

Entry Entry::nested(const Json& object) const {
  Entry inner(object, *problem_);
  inner.outer_ = this;
  return inner;
}

Field Entry::field_of(const Member& member) const {
  member.read = true;
  return Field::in_file(*member.value, *problem_, *member.name);
}

Field Entry::peek(std::string_view name) const {
  for (const Member& member : members_) {
    if (member.plain == name && !member.has_role) return Field::in_file(*member.value, *problem_, *member.name);
  }
  return find_among({});
}

Field Entry::find_among(std::span<const std::string_view> names) const {
  for (const std::string_view name : names) {
    for (const Member& member : members_) {
      if (member.plain == name && !member.has_role) return field_of(member);
    }
  }
  static const Json absent;
  return Field::in_file(absent, *problem_);
}

Field Entry::find(Role role) const {
  if (!is_named(role)) return find_among(usual_names(role));
  for (const Member& member : members_) {
    if (member.has_role && columns_->names(role, *member.name)) return field_of(member);
  }
  return find_among({});
}

void Entry::remark(std::string_view remark) const {
  if (outer_ != nullptr) return outer_->remark(remark);
  if (std::ranges::count(remarks_, remark) == 0) remarks_.emplace_back(remark);
}

std::vector<std::string> Entry::unread() const {
  std::vector<std::string> names;
  for (const Member& member : members_) {
    const std::string& name = *member.name;
    const bool is_id = member.plain == "id" || name.ends_with("_id") || name.ends_with("Id") || name.ends_with(" ID");
    if (!member.read && !is_id && !name.empty()) names.push_back(name);
  }
  return names;
}

void Entry::reject(std::string_view message) const {
  if (problem_->ok()) *problem_ = invalid("{}", message);
}

Field unpacked(const Field& field) {
  const auto* text = field.value().get_ptr<const std::string*>();
  if (text == nullptr || text->find_first_of("[{") != 0) return field;
  Result<Json> parsed = base::parse_json(*text);
  if (parsed.ok()) return field.with(*std::move(parsed));
  if (text->starts_with("[{'role'") || text->starts_with("[{'content'") || text->starts_with("[{'from'")) {
    field.reject("holds messages as Python prints them; write them with json.dumps, or export JSON Lines");
  } else if (text->starts_with(R"([{"role")")) {
    field.reject("holds messages that are cut off or not valid JSON");
  }
  return field;
}

int read_token_count(const Field& field) {
  if (!field.value().is_string()) return field.integer(0, kMaxPlannedTokens).value_or(0);
  const auto& text = field.value().get_ref<const std::string&>();
  const Json number = base::parse_number<double>(ungrouped(text)).value_or(-1);
  const std::optional<int64_t> count = base::whole_number(number, 0, kMaxPlannedTokens);
  // "2.000" is ambiguous: in many countries it is two thousand.
  if (count && !text.ends_with(".000")) return static_cast<int>(*count);
  field.expected(fmt::format("a whole number from 0 to {}", kMaxPlannedTokens));
  return 0;
}

Json read_list(const Field& field, std::string_view expected) {
  Result<Json> list = field.value().is_string() ? base::parse_json(field.value().get<std::string>()) : field.value();
  if (list.ok() && list->is_array()) return *std::move(list);
  field.expected(expected);
  return Json::array();
}

}  // namespace miser::measure
