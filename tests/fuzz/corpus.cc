#include "corpus.h"

#include <filesystem>
#include <fstream>
#include <iterator>

namespace miser::fuzz {

Corpus read_corpus(std::string_view kind, std::string_view target) {
  const std::filesystem::path folder = std::filesystem::path(MISER_FUZZ_FOLDER) / kind / target;
  Corpus corpus;
  if (!exists(folder)) return corpus;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    std::ifstream file(entry.path(), std::ios::binary);
    corpus[entry.path()].assign(std::istreambuf_iterator<char>(file), {});
  }
  return corpus;
}

}  // namespace miser::fuzz
