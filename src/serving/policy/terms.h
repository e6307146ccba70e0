#pragma once

#include <functional>
#include <string_view>

namespace miser::policy {

// Gives each term of a text to `take`, for any script, and without a dictionary.
//
// Case and the compatibility forms of characters are folded (NFKD). A word is a run of letters, marks and digits. It
// gives itself and, as a stem, its first five code points followed by "*". In scripts that leave no spaces between
// words, each character with its marks is a term, and so is each pair of neighbours.
void for_each_term(std::string_view text, const std::function<void(std::u32string_view)>& take);

}  // namespace miser::policy
