#pragma once

#include <string>
#include <string_view>

namespace miser::fuzz {

// A temporary folder, for the parsers that take a path.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::string& path() const { return path_; }
  std::string put(std::string_view name, std::string_view bytes) const;  // returns the file's path

 private:
  std::string path_;
};

}  // namespace miser::fuzz
