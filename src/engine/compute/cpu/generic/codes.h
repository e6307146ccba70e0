#pragma once

// Writing and reading the quantised layouts of layout.h.

#include "engine/compute/cpu/generic/vectors.h"
#include "engine/compute/cpu/kernels.h"
#include "engine/weights/blocks.h"

namespace miser::compute::MISER_ISA {

// kIq4Levels as bytes, plus 128 unless the instruction set multiplies signed weights.
struct LevelTable {
  uint8_t bytes[16];
};
inline constexpr LevelTable kLevelTable = [] {
  LevelTable table = {};
  for (int i = 0; i < 16; ++i)
    table.bytes[i] = static_cast<uint8_t>(weights::kIq4Levels[i] + (kSignedWeights ? 0 : 128));
  return table;
}();

// The bits of an unpacked code, and the code that then stands for 0.
template <Layout L>
inline constexpr int kCodeBits = L.levels ? 8 : L.low_bits + L.high_bits;
template <Layout L>
inline constexpr int kZeroCode = kSignedWeights && kCodeBits<L> == 8 ? 0 : L.zero;

// Planes of `Width` bits, which hold the bits of each code from bit `At` up.
template <int Width, int At>
struct Planes {
  static constexpr int kStepsPerPlane = 8 / Width;
  static constexpr uint32_t kMask = ((1U << Width) - 1) * 0x01010101U << At;

  MISER_INLINE static void write(const uint32_t (&steps)[kBlockSteps], std::byte* lane) {
    MISER_UNROLL
    for (int plane = 0; plane < Width; ++plane) {
      uint32_t word = 0;
      MISER_UNROLL
      for (int i = 0; i < kStepsPerPlane; ++i) word |= (steps[plane * kStepsPerPlane + i] & kMask) >> At << (i * Width);
      store(lane + plane * kVectorBytes, word);
    }
  }

  MISER_INLINE static Bits read(const std::byte* planes, int step) {
    const auto plane = load<Bits>(planes + step / kStepsPerPlane * kVectorBytes);
    const int down = step % kStepsPerPlane * Width - At;
    return (down >= 0 ? plane >> down : plane << -down) & kMask;
  }
};

// One group of a panel. `vector` is 0 or 1.
template <Layout L, class Byte = const std::byte>
struct Group {
  static constexpr int kBytes = L.group_bytes() * kPanelRows;
  static constexpr int kBlocks = L.group / kBlock;
  static constexpr int kSubBlocks = kBlock / L.sub_block;  // in a block
  static constexpr bool kRotated = kRotates<kBlockSteps / kSubBlocks>;
  using Low = Planes<L.low_bits, 0>;
  using High = Planes<L.high_bits == 0 ? 1 : L.high_bits, L.low_bits % 8>;

  Byte* start;

  MISER_INLINE Byte* scales(int row) const { return start + 2 * row; }
  MISER_INLINE Byte* offsets(int row) const { return start + 2 * (kPanelRows + row); }
  MISER_INLINE Byte* sub_scales(int sub, int row) const { return start + (L.sub_scales_at() + sub) * kPanelRows + row; }
  MISER_INLINE Byte* sub_offsets(int sub, int row) const {
    return start + (L.sub_offsets_at() + sub) * kPanelRows + row;
  }
  MISER_INLINE Byte* planes(int block, int vector) const {
    return start + L.codes_at() * kPanelRows + (2 * block + vector) * L.block_bytes() * kLanes;
  }

  MISER_INLINE Float scale(int sub, int vector) const {
    const Float value = load_f16(scales(vector * kLanes));
    return kBlocks == 1 ? value : value * to_float(load_i8(sub_scales(sub, vector * kLanes)));
  }

  MISER_INLINE Float offset(int sub, int vector) const {
    const Float value = load_f16(offsets(vector * kLanes));
    return kBlocks == 1 ? value : value * to_float(load_i8(sub_offsets(sub, vector * kLanes)));
  }

  // Four codes to a lane.
  MISER_INLINE Bits codes(int block, int vector, int step) const {
    Bits bits = Low::read(planes(block, vector), step);
    if constexpr (L.high_bits > 0) bits |= High::read(planes(block, vector) + L.low_bits * kVectorBytes, step);
    if constexpr (L.levels) bits = look_up(kLevelTable.bytes, bits);
    return bits;
  }
};

template <Layout L>
void pack_codes(const std::byte* source, int cols, int row, std::byte* panel) {
  using Target = Group<L, std::byte>;
  constexpr uint32_t kToSigned = kSignedWeights && L.low_bits == 8 ? 0x80808080 : 0;
  const int source_bytes = weights::facts(L.type).block_bytes;
  weights::BlockParts parts = {};
  for (Target group{panel}; cols > 0; cols -= L.group, source += source_bytes, group.start += Target::kBytes) {
    weights::split_block(L.type, source, parts);
    store(group.scales(row), parts.scale);
    if constexpr (L.affine) store(group.offsets(row), parts.offset);
    for (int sub = 0; sub < L.sub_blocks(); ++sub) {
      store(group.sub_scales(sub, row), reinterpret_cast<const int8_t*>(&parts.sub_scales)[sub]);
      if constexpr (L.affine)
        store(group.sub_offsets(sub, row), reinterpret_cast<const int8_t*>(&parts.sub_offsets)[sub]);
    }
    for (int block = 0; block < Target::kBlocks; ++block) {
      uint32_t steps[kBlockSteps];
      const auto* const codes = reinterpret_cast<const uint8_t*>(&parts.codes) + block * kBlock;
      MISER_UNROLL
      for (unsigned step = 0; step < kBlockSteps; ++step) {
        steps[step] = load<uint32_t>(codes + 4 * ((step + (Target::kRotated ? row : 0)) % kBlockSteps)) ^ kToSigned;
      }
      std::byte* lane = group.planes(block, row / kLanes) + 4 * (row % kLanes);
      Target::Low::write(steps, lane);
      if constexpr (L.high_bits > 0) Target::High::write(steps, lane + L.low_bits * kVectorBytes);
    }
  }
}

template <Layout L>
void unpack_codes(const std::byte* panel, int cols, int row, float* out) {
  const int vector = row / kLanes;
  const int lane = row % kLanes;
  for (Group<L> group{panel}; cols > 0; cols -= L.group, group.start += group.kBytes) {
    for (int sub = 0; sub < L.group / L.sub_block; ++sub) {
      const float scale = group.scale(sub, vector)[lane];
      const float offset = L.affine ? group.offset(sub, vector)[lane] : 0;
      for (int column = sub * L.sub_block; column < (sub + 1) * L.sub_block; column += 4) {
        const int step = (column / 4 + (group.kRotated ? kBlockSteps - lane : 0)) % kBlockSteps;
        const uint32_t four = group.codes(column / kBlock, vector, step)[lane];
        for (int shift = 0; shift < 32; shift += 8) {
          const int code = kSignedWeights ? static_cast<int8_t>(four >> shift) : static_cast<uint8_t>(four >> shift);
          *out++ = scale * static_cast<float>(code - kZeroCode<L>) + offset;
        }
      }
    }
  }
}

}  // namespace miser::compute::MISER_ISA
