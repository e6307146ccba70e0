#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace miser::policy {

// Each document's relevance to the query, by Lucene's form of BM25 with k1 = 1.2 and b = 0.75. The documents themselves
// are the corpus, and a term that the query repeats counts once.
std::vector<double> bm25(std::string_view query, std::span<const std::string_view> documents);

}  // namespace miser::policy
