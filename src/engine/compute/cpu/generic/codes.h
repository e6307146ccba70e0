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

  MISER_INLINE static uint32_t join(const uint32_t (&steps)[kBlockSteps], int plane) {
    uint32_t word = 0;
    MISER_UNROLL
    for (int i = 0; i < kStepsPerPlane; ++i) word |= (steps[plane * kStepsPerPlane + i] & kMask) >> At << (i * Width);
    return word;
  }

  MISER_INLINE static Bits take(Bits plane, int step) {
    const int down = step % kStepsPerPlane * Width - At;
    return (down >= 0 ? plane >> down : plane << -down) & kMask;
  }
};

// Three planes that hold four steps of 6-bit codes. The first three steps are the planes' low bits. The top two bits of
// each byte are chosen so that the planes, shifted and xored, give the fourth. That takes about half the instructions
// of low and high planes.
struct SixBitPlanes {
  static constexpr uint32_t kMask = 0x3f3f3f3f;

  template <class Word>
  MISER_INLINE static Word fourth(Word a, Word b, Word c) {
    return ((a >> 2) ^ (b >> 4) ^ (c >> 6)) & kMask;
  }

  MISER_INLINE static uint32_t join(const uint32_t (&steps)[kBlockSteps], int plane) {
    const uint32_t* const four = steps + plane / 3 * 4;
    const uint32_t missing = four[3] ^ fourth(four[0], four[1], four[2]);
    return four[plane % 3] | (missing << (2 + plane % 3 * 2) & ~kMask);
  }

  template <class Plane>
  MISER_INLINE static Bits take(const Plane& plane, int step) {
    const int first = step / 4 * 3;
    return step % 4 < 3 ? plane(first + step % 4) & kMask : fourth(plane(first), plane(first + 1), plane(first + 2));
  }
};

// Walks the blocks of a panel. `vector` is 0 or 1, and `sub` counts the sub-blocks of the current block.
template <Layout L>
class BlockCursor {
 public:
  static constexpr int kGroupBlocks = L.group / kBlock;
  static constexpr int kSubBlocks = kBlock / L.sub_block;
  static constexpr int kSteps = kBlockSteps / kSubBlocks;
  static constexpr int kPlanes = L.low_bits + L.high_bits;
  using Low = Planes<L.low_bits, 0>;
  using High = Planes<L.high_bits == 0 ? 1 : L.high_bits, L.low_bits % 8>;

  MISER_INLINE explicit BlockCursor(const Panel& panel) {
    const int64_t blocks = panel.cols / kBlock;
    header_ = panel.data + panel.index * (blocks / kGroupBlocks) * kHeaderBytes;
    std::byte* stream = panel.data + panel.count * (blocks / kGroupBlocks) * kHeaderBytes + kStreamGap;
    MISER_UNROLL
    for (int half = 0; half < 2; ++half) {
      planes_[half] = stream + panel.index * blocks * kHalfBytes[half];
      vector_stride_[half] = panel.count * blocks * kHalfBytes[half] + kStreamGap;
      stream += 2 * vector_stride_[half];
    }
  }

  MISER_INLINE void advance() {
    planes_[0] += kHalfBytes[0];
    planes_[1] += kHalfBytes[1];
    block_ = (block_ + 1) % kGroupBlocks;
    header_ += block_ == 0 ? kHeaderBytes : 0;
  }

  template <Cache Level>
  MISER_INLINE void prefetch(int distance) const {
    fetch<Level>(header_ + block_ * (kHeaderBytes / kGroupBlocks) + smaller(distance, kHeaderAhead));
    MISER_UNROLL
    for (int stream = 0; stream < 4; ++stream) {
      MISER_UNROLL
      for (int line = 0; line < kHalfBytes[stream / 2]; line += 64) {
        fetch<Level>(planes_[stream / 2] + stream % 2 * vector_stride_[stream / 2] + line + distance);
      }
    }
  }

  MISER_INLINE std::byte* scale_of(int row) const { return header_ + 2 * row; }
  MISER_INLINE std::byte* offset_of(int row) const { return header_ + 2 * (kPanelRows + row); }
  MISER_INLINE std::byte* sub_scale_of(int sub, int row) const {
    return header_ + (L.sub_scales_at() + block_ * kSubBlocks + sub) * kPanelRows + row;
  }
  MISER_INLINE std::byte* sub_offset_of(int row) const {
    return header_ + (L.sub_offsets_at() + block_) * kPanelRows + row;
  }
  MISER_INLINE std::byte* plane(int index, int vector) const {
    const int half = index >= kFirstPlanes ? 1 : 0;
    return planes_[half] + vector * vector_stride_[half] + (index - half * kFirstPlanes) * kVectorBytes;
  }

  MISER_INLINE Float scale(int sub, int vector) const {
    const Float value = load_f16(scale_of(vector * kLanes));
    return kGroupBlocks == 1 ? value : value * to_float(load_i8(sub_scale_of(sub, vector * kLanes)));
  }

  MISER_INLINE Float offset(int vector) const {
    const Float value = load_f16(offset_of(vector * kLanes));
    return kGroupBlocks == 1 ? value : value * to_float(load_i8(sub_offset_of(vector * kLanes)));
  }

  // Four codes to a lane.
  MISER_INLINE Bits codes(int vector, int step) const {
    const auto read = [&](int index) MISER_INLINE_LAMBDA { return load<Bits>(plane(index, vector)); };
    if constexpr (kPlanes == 6) return SixBitPlanes::take(read, step);
    Bits bits = Low::take(read(step / Low::kStepsPerPlane), step);
    if constexpr (L.high_bits > 0) bits |= High::take(read(L.low_bits + step / High::kStepsPerPlane), step);
    if constexpr (L.levels) bits = look_up(kLevelTable.bytes, bits);
    return bits;
  }

  // A row's word of a plane, from its four codes in each step.
  MISER_INLINE static uint32_t join(const uint32_t (&steps)[kBlockSteps], int plane) {
    if constexpr (kPlanes == 6) return SixBitPlanes::join(steps, plane);
    return plane < L.low_bits ? Low::join(steps, plane) : High::join(steps, plane - L.low_bits);
  }

  // The first of the four columns of a block that a row has in a step.
  MISER_INLINE static unsigned column(unsigned step, unsigned row) {
    return 4 * ((step + (kRotates<kSteps> ? row : 0)) % kBlockSteps);
  }

 private:
  static constexpr int kHeaderBytes = L.header_bytes() * kPanelRows;
  static constexpr int kHeaderAhead = 768;  // the headers' stream moves slowly
  static constexpr int kFirstPlanes = (kPlanes + 1) / 2;
  static constexpr int kHalfBytes[2] = {kFirstPlanes * kVectorBytes, (kPlanes - kFirstPlanes) * kVectorBytes};

  std::byte* header_;
  std::byte* planes_[2];
  int64_t vector_stride_[2];
  unsigned block_ = 0;  // within its group
};

template <Layout L>
void pack_codes(const std::byte* source, const Panel& panel, int row) {
  using Cursor = BlockCursor<L>;
  constexpr uint32_t kToSigned = kSignedWeights && L.low_bits == 8 ? 0x80808080 : 0;
  const int source_bytes = weights::facts(L.type).block_bytes;
  weights::BlockParts parts = {};
  // Not through std::array's functions: see kernels.h.
  const auto* const sub_scales = reinterpret_cast<const int8_t*>(&parts.sub_scales);
  const auto* const sub_offsets = reinterpret_cast<const int8_t*>(&parts.sub_offsets);
  const auto* const codes = reinterpret_cast<const uint8_t*>(&parts.codes);

  Cursor cursor(panel);
  for (int cols = panel.cols; cols > 0; cols -= L.group, source += source_bytes) {
    for (int line = 0; line < source_bytes; line += 64) __builtin_prefetch(source + line + 2048);
    weights::split_block(L.type, source, parts);
    store(cursor.scale_of(row), parts.scale);
    if constexpr (L.affine) store(cursor.offset_of(row), parts.offset);
    for (int block = 0; block < Cursor::kGroupBlocks; ++block, cursor.advance()) {
      for (int sub = 0; L.group > kBlock && sub < Cursor::kSubBlocks; ++sub) {
        store(cursor.sub_scale_of(sub, row), sub_scales[block * Cursor::kSubBlocks + sub]);
        if constexpr (L.affine) store(cursor.sub_offset_of(row), sub_offsets[block]);
      }
      uint32_t steps[kBlockSteps];
      MISER_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        steps[step] = load<uint32_t>(codes + block * kBlock + Cursor::column(step, row)) ^ kToSigned;
      }
      MISER_UNROLL
      for (int plane = 0; plane < Cursor::kPlanes; ++plane) {
        store(cursor.plane(plane, row / kLanes) + 4 * (row % kLanes), Cursor::join(steps, plane));
      }
    }
  }
}

template <Layout L>
void unpack_codes(const Panel& panel, int row, float* out) {
  // Unsigned codes are read as signed bytes, 128 lower.
  constexpr int kShift = kSignedWeights ? 0 : 128;
  const int vector = row / kLanes;
  const int lane = row % kLanes;
  BlockCursor<L> cursor(panel);
  for (int cols = panel.cols; cols > 0; cols -= kBlock, cursor.advance(), out += kBlock) {
    int8_t codes[kBlock];
    MISER_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      store<uint32_t>(codes + cursor.column(step, row), cursor.codes(vector, step)[lane] ^ (kShift * 0x01010101U));
    }
    const float offset = L.affine ? cursor.offset(vector)[lane] : 0;
    MISER_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      const Float values = to_float(load_i8(codes + i) + (kShift - kZeroCode<L>));
      store(out + i, cursor.scale(i / L.sub_block, vector)[lane] * values + offset);
    }
  }
}

}  // namespace miser::compute::MISER_ISA
