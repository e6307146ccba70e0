#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/result.h"
#include "engine/weights/gguf.h"

namespace miser::model {

// Checked reading of a JSON file or of GGUF metadata. A getter without a default needs its key. The first problem is
// kept for status(), and getters still give values within their bounds, so that a reader needs no early returns.
class Fields {
 public:
  static Result<Fields> from_json_file(const std::string& path);
  Fields(const weights::GgufMetadata& metadata, std::string path);

  // The JSON object `key`, or the GGUF keys that begin with `key` and a dot. It shares this one's status.
  Fields section(std::string_view key);

  bool has(std::string_view key) const;  // null does not count
  bool is_null(std::string_view key) const;
  bool is_empty() const;  // a JSON section without members
  bool is_list(std::string_view key) const;
  std::vector<std::string> keys() const;  // of a JSON section

  bool flag(std::string_view key, bool absent);
  int integer(std::string_view key, int low, int high, std::optional<int> absent = {});
  double number(std::string_view key, double low, double high, std::optional<double> absent = {});
  std::string text(std::string_view key, std::optional<std::string_view> absent = {});
  std::vector<std::string> texts(std::string_view key);
  std::vector<float> numbers(std::string_view key, size_t count, double low, double high);
  std::vector<int64_t> integers(std::string_view key);  // of one or of a list; empty if absent

  // Records a problem. `reason` reads on from the key's name.
  void refuse(std::string_view key, std::string_view reason);
  Status status() const;

 private:
  struct File;
  struct Value;

  Fields() = default;
  Value find(std::string_view key) const;
  void mismatch(std::string_view key, std::string_view expected);

  std::shared_ptr<File> file_;
  std::vector<std::string> sections_;  // from the outermost
};

}  // namespace miser::model
