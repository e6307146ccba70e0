#include "scratch.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/base/check.h"

namespace miser::fuzz {

Scratch::Scratch() : path_(std::filesystem::temp_directory_path() / "miser-fuzz-XXXXXX") {
  MISER_CHECK(mkdtemp(path_.data()) != nullptr);
}

Scratch::~Scratch() { std::filesystem::remove_all(path_); }

std::string Scratch::put(std::string_view name, std::string_view bytes) const {
  const std::string file = path_ + "/" + std::string(name);
  MISER_CHECK(std::ofstream(file, std::ios::binary) << bytes << std::flush);
  return file;
}

}  // namespace miser::fuzz
