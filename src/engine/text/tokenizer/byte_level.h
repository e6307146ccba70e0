#pragma once

#include <string>
#include <string_view>

// GPT-2's alphabet, which spells each of the 256 bytes as one printable character.
namespace miser::text::tokenizer {

// Writes at most two bytes for each of `bytes`. Returns the end of what it wrote.
char* spell_bytes(std::string_view bytes, char* out);

// Appends the bytes that `spelling` stands for, or `spelling` itself if it has a character outside the alphabet.
void append_unspelled(std::string_view spelling, std::string& out);

}  // namespace miser::text::tokenizer
