#include "engine/text/jinja/from_json.h"

namespace miser::text::jinja {
namespace {

Value convert(const Json& json) {
  if (json.is_string()) return Str(json.get_ref<const std::string&>(), Origin::request);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<uint64_t>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_array()) {
    ListBuilder items;
    for (const Json& item : json) items.add(from_request(item));
    return items.list();
  }
  if (!json.is_object()) return None{};
  auto dict = std::make_shared<Dict>();
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    dict->set(Value(Str(key, Origin::request)).from(Origin::request), from_request(value));
  }
  return dict;
}

}  // namespace

Value from_request(const Json& json) {
  const StackLevel level;
  return convert(json).from(Origin::request);
}

}  // namespace miser::text::jinja
