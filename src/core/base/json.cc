#include "core/base/json.h"

#include <unordered_map>
#include <vector>

#include "core/base/file.h"

namespace miser::base {
namespace {

// The library's own tree builder has no depth limit, searches an ordered object for every key that it adds, and copies
// all the members whenever the object grows.
class TreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit TreeBuilder(Json& root) : root_(root) {}
  const std::string& problem() const { return problem_; }

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(number_integer_t value) override { return put(value); }
  bool number_unsigned(number_unsigned_t value) override { return put(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return put(value); }
  bool string(string_t& value) override { return put(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return put(std::move(close().values)); }

  bool key(string_t& name) override {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_object() override {
    Level level = close();
    Json object = Json::object();
    auto& members = static_cast<Json::object_t::Container&>(object.get_ref<Json::object_t&>());
    members.reserve(level.keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < level.keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(level.keys[i], members.size());
      if (is_new) members.emplace_back(level.keys[i], nullptr);
      members[place->second].second = std::move(level.values[i]);
    }
    return put(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string_view what = error.what();
    what.remove_prefix(what.find("] ") + 2);
    problem_ = what.substr(0, std::min(what.find("; last read"), size_t{200}));
    return false;
  }

 private:
  struct Level {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool put(Json value) {
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  bool open() {
    if (open_.size() == kMaxJsonDepth) {
      problem_ = fmt::format("nested more than {} levels deep", kMaxJsonDepth);
      return false;
    }
    open_.emplace_back();
    return true;
  }

  Level close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  Json& root_;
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
