#pragma once

#include <map>
#include <string>
#include <string_view>

namespace miser::fuzz {

using Corpus = std::map<std::string, std::string>;  // by path

// The committed files of one target. `kind` is "seeds" or "regressions".
Corpus read_corpus(std::string_view kind, std::string_view target);

}  // namespace miser::fuzz
