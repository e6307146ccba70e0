#include "engine/weights/blocks.h"

#include <cstring>

#include "core/base/check.h"
#include "core/base/half.h"

namespace miser::weights {
namespace {

uint16_t load_u16(const uint8_t* bytes) {
  uint16_t value = 0;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

void store_u16(uint16_t value, uint8_t* bytes) { std::memcpy(bytes, &value, sizeof value); }

// Every format packs its codes as bit fields. Within a run of Width bytes, field f of byte i belongs to code
// f * Width + i; runs follow each other. The field holds the code's bits from Shift up.
template <int Bits, int Width, int Codes, int Shift = 0>
struct Fields {
  static constexpr int kPerByte = 8 / Bits;
  static constexpr int kRuns = Codes / kPerByte / Width;
  static constexpr int kMask = (1 << Bits) - 1;

  // The lowest bits are read first, and overwrite the codes.
  static void read(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
    for (int run = 0; run < kRuns; ++run, bytes += Width) {
#pragma GCC unroll 8
      for (int field = 0; field < kPerByte; ++field, codes += Width) {
#pragma GCC unroll 1  // a loop that is unrolled first is not vectorised
        for (int i = 0; i < Width; ++i) {
          const auto bits = static_cast<uint8_t>(((bytes[i] >> (field * Bits)) & kMask) << Shift);
          codes[i] = Shift == 0 ? bits : codes[i] | bits;
        }
      }
    }
  }

  static void write(const uint8_t* __restrict codes, uint8_t* __restrict bytes) {
    for (int run = 0; run < kRuns; ++run, bytes += Width) {
#pragma GCC unroll 8
      for (int field = 0; field < kPerByte; ++field, codes += Width) {
#pragma GCC unroll 1
        for (int i = 0; i < Width; ++i) {
          const auto bits = static_cast<uint8_t>(((codes[i] >> Shift) & kMask) << (field * Bits));
          bytes[i] = field == 0 ? bits : bytes[i] | bits;
        }
      }
    }
  }
};

using Nibbles = Fields<4, 16, 32>;
using KNibbles = Fields<4, 32, 256>;
using Q5kHighBits = Fields<1, 32, 256, 4>;
using Q6kNibbles = Fields<4, 64, 256>;
using Q6kHighBits = Fields<2, 32, 256, 4>;

constexpr uint64_t kEachByte = 0x0101010101010101;

// In q5_0 and q5_1, bit i of four bytes is the fifth bit of code i. Multiplying moves eight at once.
void read_fifth_bits(const uint8_t* bytes, uint8_t* codes) {
  for (int i = 0; i < 4; ++i, codes += 8) {
    const uint64_t own_bit = (bytes[i] * kEachByte) & 0x8040201008040201;
    uint64_t eight = 0;
    std::memcpy(&eight, codes, sizeof eight);
    eight |= ((own_bit + 0x7f * kEachByte) >> 3) & (0x10 * kEachByte);
    std::memcpy(codes, &eight, sizeof eight);
  }
}

void write_fifth_bits(const uint8_t* codes, uint8_t* bytes) {
  for (int i = 0; i < 4; ++i, codes += 8) {
    uint64_t eight = 0;
    std::memcpy(&eight, codes, sizeof eight);
    bytes[i] = static_cast<uint8_t>((((eight >> 4) & kEachByte) * 0x0102040810204080) >> 56);
  }
}

// The first 16 bytes of q4_k and q5_k: d, dmin, and eight scales and offsets of six bits. The first four of each have
// a byte's low bits; the last four have a nibble of bytes 8 to 11, and the top bits of those bytes.
void read_k_header(const uint8_t* __restrict block, BlockParts& parts) {
  parts.scale = load_u16(block);
  parts.offset = load_u16(block + 2) ^ 0x8000;
  const uint8_t* packed = block + 4;
  for (int s = 0; s < 4; ++s) {
    parts.sub_scales[s] = static_cast<int8_t>(packed[s] & 63);
    parts.sub_offsets[s] = static_cast<int8_t>(packed[s + 4] & 63);
    parts.sub_scales[s + 4] = static_cast<int8_t>((packed[s + 8] & 15) | (packed[s] >> 6 << 4));
    parts.sub_offsets[s + 4] = static_cast<int8_t>((packed[s + 8] >> 4) | (packed[s + 4] >> 6 << 4));
  }
}

void write_k_header(const BlockParts& parts, uint8_t* block) {
  store_u16(parts.scale, block);
  store_u16(parts.offset ^ 0x8000, block + 2);
  uint8_t* packed = block + 4;
  for (int s = 0; s < 4; ++s) {
    packed[s] = static_cast<uint8_t>(parts.sub_scales[s] | (parts.sub_scales[s + 4] >> 4 << 6));
    packed[s + 4] = static_cast<uint8_t>(parts.sub_offsets[s] | (parts.sub_offsets[s + 4] >> 4 << 6));
    packed[s + 8] = static_cast<uint8_t>((parts.sub_scales[s + 4] & 15) | (parts.sub_offsets[s + 4] << 4));
  }
}

void split_q8_0(const uint8_t* __restrict block, BlockParts& parts) {
  parts.scale = load_u16(block);
#pragma GCC unroll 1
  for (int i = 0; i < 32; ++i) parts.codes[i] = block[2 + i] ^ 0x80;
}

// d, perhaps an offset, perhaps fifth bits, then nibbles.
template <bool HasOffset, bool HasFifthBits>
void split_small(const uint8_t* block, BlockParts& parts) {
  constexpr int kHeader = HasOffset ? 4 : 2;
  parts.scale = load_u16(block);
  if (HasOffset) parts.offset = load_u16(block + 2);
  Nibbles::read(block + kHeader + (HasFifthBits ? 4 : 0), parts.codes.data());
  if (HasFifthBits) read_fifth_bits(block + kHeader, parts.codes.data());
}

template <bool HasOffset, bool HasFifthBits>
void join_small(const BlockParts& parts, uint8_t* block) {
  constexpr int kHeader = HasOffset ? 4 : 2;
  store_u16(parts.scale, block);
  if (HasOffset) store_u16(parts.offset, block + 2);
  Nibbles::write(parts.codes.data(), block + kHeader + (HasFifthBits ? 4 : 0));
  if (HasFifthBits) write_fifth_bits(parts.codes.data(), block + kHeader);
}

// Six-bit scales, stored plus 32.
template <int Count, int LowWidth, int HighWidth>
void read_signed_scales(const uint8_t* low, const uint8_t* high, BlockParts& parts) {
  std::array<uint8_t, Count> scales;
  Fields<4, LowWidth, Count>::read(low, scales.data());
  Fields<2, HighWidth, Count, 4>::read(high, scales.data());
  for (int s = 0; s < Count; ++s) parts.sub_scales[s] = static_cast<int8_t>(scales[s] - 32);
}

// What dequantize() needs beyond BlockParts.
struct Formula {
  int sub_block = 32;
  int zero = 0;
  bool has_offset = false;
  bool has_levels = false;
};

Formula formula(TensorType type) {
  switch (type) {
    case TensorType::q8_0:
      return {.zero = 128};
    case TensorType::q5_0:
      return {.zero = 16};
    case TensorType::q4_0:
      return {.zero = 8};
    case TensorType::q6_k:
      return {.sub_block = 16, .zero = 32};
    case TensorType::q3_k:
      return {.sub_block = 16, .zero = 4};
    case TensorType::iq4_nl:
    case TensorType::iq4_xs:
      return {.has_levels = true};
    default:
      return {.has_offset = true};
  }
}

void dequantize_blocks(TensorType type, const std::byte* block, std::span<float> out) {
  const TypeFacts layout = facts(type);
  const Formula form = formula(type);
  MISER_CHECK(out.size() % layout.block_weights == 0);
  BlockParts parts{};
  parts.sub_scales[0] = parts.sub_offsets[0] = 1;  // blocks of 32 leave these alone
  for (float* next = out.data(); next != out.data() + out.size(); block += layout.block_bytes) {
    split_block(type, block, parts);
    const uint8_t* codes = parts.codes.data();
    for (int s = 0; s < layout.block_weights / form.sub_block; ++s, codes += form.sub_block, next += form.sub_block) {
      const float scale = base::f16_to_float(parts.scale) * static_cast<float>(parts.sub_scales[s]);
      if (form.has_levels) {
        for (int i = 0; i < form.sub_block; ++i) next[i] = scale * static_cast<float>(kIq4Levels[codes[i]]);
      } else if (form.has_offset) {
        const float offset = base::f16_to_float(parts.offset) * static_cast<float>(parts.sub_offsets[s]);
        for (int i = 0; i < form.sub_block; ++i) next[i] = scale * static_cast<float>(codes[i]) + offset;
      } else {
        for (int i = 0; i < form.sub_block; ++i) next[i] = scale * static_cast<float>(codes[i] - form.zero);
      }
    }
  }
}

template <float (*ToFloat)(uint16_t)>
void widen(const std::byte* __restrict bytes, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) out[i] = ToFloat(load_u16(reinterpret_cast<const uint8_t*>(bytes) + 2 * i));
}

template <class Integer>
void integers_to_floats(const std::byte* bytes, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    Integer value = 0;
    std::memcpy(&value, bytes + i * sizeof value, sizeof value);
    out[i] = static_cast<float>(value);
  }
}

}  // namespace

void split_block(TensorType type, const std::byte* block, BlockParts& parts) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(block);
  uint8_t* codes = parts.codes.data();
  parts.offset = 0;
  switch (type) {
    case TensorType::q8_0:
      return split_q8_0(bytes, parts);
    case TensorType::q4_0:
    case TensorType::iq4_nl:
      return split_small<false, false>(bytes, parts);
    case TensorType::q4_1:
      return split_small<true, false>(bytes, parts);
    case TensorType::q5_0:
      return split_small<false, true>(bytes, parts);
    case TensorType::q5_1:
      return split_small<true, true>(bytes, parts);
    case TensorType::q3_k:  // 32 bytes of third bits, 64 of low bits, 12 of scales, d
      parts.scale = load_u16(bytes + 108);
      read_signed_scales<16, 8, 4>(bytes + 96, bytes + 104, parts);
      Fields<2, 32, 256>::read(bytes + 32, codes);
      return Fields<1, 32, 256, 2>::read(bytes, codes);
    case TensorType::q4_k:
      read_k_header(bytes, parts);
      return KNibbles::read(bytes + 16, codes);
    case TensorType::q5_k:
      read_k_header(bytes, parts);
      KNibbles::read(bytes + 48, codes);
      return Q5kHighBits::read(bytes + 16, codes);
    case TensorType::q6_k:  // 128 bytes of nibbles, 64 of high bits, 16 of scales, d
      parts.scale = load_u16(bytes + 208);
      std::memcpy(parts.sub_scales.data(), bytes + 192, 16);
      Q6kNibbles::read(bytes, codes);
      return Q6kHighBits::read(bytes + 128, codes);
    case TensorType::iq4_xs:  // d, 2 bytes of the scales' high bits, 4 of their nibbles, 128 of codes
      parts.scale = load_u16(bytes);
      read_signed_scales<8, 1, 1>(bytes + 4, bytes + 2, parts);
      return Fields<4, 16, 256>::read(bytes + 8, codes);
    default:
      base::check_failed("the type has blocks", __FILE__, __LINE__);
  }
}

void join_block(TensorType type, const BlockParts& parts, std::byte* block) {
  auto* bytes = reinterpret_cast<uint8_t*>(block);
  const uint8_t* codes = parts.codes.data();
  switch (type) {
    case TensorType::q8_0:
      store_u16(parts.scale, bytes);
      for (int i = 0; i < 32; ++i) bytes[2 + i] = codes[i] ^ 0x80;
      return;
    case TensorType::iq4_xs: {
      std::array<uint8_t, 8> scales;
      for (int s = 0; s < 8; ++s) scales[s] = static_cast<uint8_t>(parts.sub_scales[s] + 32);
      store_u16(parts.scale, bytes);
      Fields<2, 1, 8, 4>::write(scales.data(), bytes + 2);
      Fields<4, 1, 8>::write(scales.data(), bytes + 4);
      return Fields<4, 16, 256>::write(codes, bytes + 8);
    }
    case TensorType::q4_0:
    case TensorType::iq4_nl:
      return join_small<false, false>(parts, bytes);
    case TensorType::q5_0:
      return join_small<false, true>(parts, bytes);
    case TensorType::q5_1:
      return join_small<true, true>(parts, bytes);
    case TensorType::q4_k:
      write_k_header(parts, bytes);
      return KNibbles::write(codes, bytes + 16);
    case TensorType::q5_k:
      write_k_header(parts, bytes);
      KNibbles::write(codes, bytes + 48);
      return Q5kHighBits::write(codes, bytes + 16);
    case TensorType::q6_k:
      store_u16(parts.scale, bytes + 208);
      std::memcpy(bytes + 192, parts.sub_scales.data(), 16);
      Q6kNibbles::write(codes, bytes);
      return Q6kHighBits::write(codes, bytes + 128);
    default:
      base::check_failed("the type can be written", __FILE__, __LINE__);
  }
}

void dequantize(TensorType type, const std::byte* bytes, std::span<float> out) {
  if (type == TensorType::f32) {
    std::memcpy(out.data(), bytes, out.size_bytes());
  } else if (type == TensorType::f16) {
    widen<base::f16_to_float>(bytes, out);
  } else if (type == TensorType::bf16) {
    widen<base::bf16_to_float>(bytes, out);
  } else if (type == TensorType::i32 || type == TensorType::i64) {
    type == TensorType::i32 ? integers_to_floats<int32_t>(bytes, out) : integers_to_floats<int64_t>(bytes, out);
  } else {
    dequantize_blocks(type, bytes, out);
  }
}

}  // namespace miser::weights
