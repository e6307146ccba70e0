#include "core/base/json.h"

#include <unordered_map>
#include <vector>

#include "core/base/file.h"

namespace miser::base {
namespace {

// The library's own tree builder has no depth limit, and searches an ordered object once for every key it adds.
class TreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit TreeBuilder(Json& root) : slot_(&root) {}
  const std::string& problem() const { return problem_; }

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return put(value); }
  bool string(string_t& value) override { return put(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Json::object()); }
  bool start_array(size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    auto& members = static_cast<Json::object_t::Container&>(open_.back().node->get_ref<Json::object_t&>());
    const auto [known, is_new] = open_.back().keys.try_emplace(name, members.size());
    if (is_new) members.emplace_back(std::move(name), nullptr);
    slot_ = &members[known->second].second;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view what = error.what();
    what.remove_prefix(what.find("] ") + 2);
    problem_ = what.substr(0, std::min(what.find("; last read"), size_t{200}));
    return false;
  }

 private:
  struct Level {
    Json* node;
    std::unordered_map<std::string, size_t> keys;
  };

  bool put(Json value) {
    if (!open_.empty() && open_.back().node->is_array()) slot_ = &open_.back().node->emplace_back();
    *slot_ = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth) {
      problem_ = fmt::format("nested more than {} levels deep", kMaxJsonDepth);
      return false;
    }
    put(std::move(container));
    open_.push_back({slot_});
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  Json* slot_;  // where the next value goes
  std::vector<Level> open_;
  std::string problem_;
};

}  // namespace

Result<Json> parse_json(std::string_view text) {
  Json root;
  TreeBuilder builder(root);
  if (!Json::sax_parse(text, &builder)) return invalid("not valid JSON: {}", builder.problem());
  return root;
}

Result<Json> read_json_file(const std::string& path) {
  MISER_ASSIGN(const std::string text, read_text_file(path));
  auto parsed = parse_json(text);
  if (!parsed.ok()) return parsed.error().within(path);
  return parsed;
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

const Json* member(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (name == key) return value.is_null() ? nullptr : &value;
  }
  return nullptr;
}

}  // namespace miser::base
