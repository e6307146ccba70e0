#pragma once

#include <bit>
#include <cstdint>

// The two 16-bit float formats, as bit patterns.
namespace miser::base {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline float f16_to_float(uint16_t bits) {
  const uint32_t sign = (uint32_t{bits} & 0x8000) << 16;
  const uint32_t rest = (uint32_t{bits} & 0x7fff) << 13;
  // Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals.
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) * 0x1p112F);
  return std::bit_cast<float>(sign | ((bits & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : finite));
}

// Rounds to nearest, ties to even. Values from 65,520 up become infinite.
inline uint16_t float_to_f16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000;
  const uint32_t rest = bits & 0x7fffffff;
  if (rest >= 0x47800000) return static_cast<uint16_t>(sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00));
  if (rest < 0x38800000) {  // subnormal: adding 0.5 rounds to a multiple of 2^-24
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F) - 0x3f000000));
  }
  return static_cast<uint16_t>(sign | ((rest - 0x38000000 + 0xfff + ((rest >> 13) & 1)) >> 13));
}

}  // namespace miser::base
