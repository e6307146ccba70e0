#include "engine/text/tokenizer/byte_level.h"

#include <array>
#include <cstdint>

#include "engine/text/tokenizer/characters.h"

namespace miser::text::tokenizer {
namespace {

constexpr int kAlphabetEnd = 0x144;

struct Alphabet {
  std::array<uint16_t, 256> code_of_byte = {};
  std::array<int16_t, kAlphabetEnd> byte_of_code = {};  // -1 outside the alphabet
};

// Printable Latin-1 stands for itself; the other bytes take the code points from U+0100 on, in order.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  alphabet.byte_of_code.fill(-1);
  int spare = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int code = printable ? byte : spare++;
    alphabet.code_of_byte[byte] = static_cast<uint16_t>(code);
    alphabet.byte_of_code[code] = static_cast<int16_t>(byte);
  }
  return alphabet;
}();

}  // namespace

char* spell_bytes(std::string_view bytes, char* out) {
  for (const char byte : bytes) {
    const int code = kAlphabet.code_of_byte[static_cast<uint8_t>(byte)];
    if (code < 0x80) {
      *out++ = static_cast<char>(code);
    } else {
      *out++ = static_cast<char>(0xC0 | (code >> 6));
      *out++ = static_cast<char>(0x80 | (code & 0x3F));
    }
  }
  return out;
}

void append_unspelled(std::string_view spelling, std::string& out) {
  const size_t start = out.size();
  for (size_t at = 0; at < spelling.size();) {
    const Character next = character_at(spelling, at);
    if (next.code >= kAlphabetEnd || kAlphabet.byte_of_code[next.code] < 0) {
      out.resize(start);
      out += spelling;
      return;
    }
    out += static_cast<char>(kAlphabet.byte_of_code[next.code]);
    at += next.length;
  }
}

}  // namespace miser::text::tokenizer
