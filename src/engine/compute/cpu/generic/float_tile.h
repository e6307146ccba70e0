#pragma once

// Floats times narrow elements, for unquantised weights and for attention. Each sum is one chain of multiply-adds in
// order of depth, so it does not depend on the tile's shape.

#include "engine/compute/cpu/generic/vectors.h"
#include "engine/compute/cpu/kernels.h"

namespace miser::compute::MISER_ISA {

// Element types. read() gives vector `v` of a line.
struct F32 {
  using Stored = float;
  MISER_INLINE static int place(int row) { return row; }
  MISER_INLINE static Float read(const std::byte* line, int v) { return load<Float>(line + v * kVectorBytes); }
};

struct F16 {
  using Stored = uint16_t;
  using Sum = Float;
  MISER_INLINE static int place(int row) { return row; }
  MISER_INLINE static Float read(const std::byte* line, int v) { return load_f16(line + v * 2 * kLanes); }
};

// A panel's two vectors share their 32-bit lanes, so that each is widened by one shift or mask.
struct Bf16 {
  using Stored = uint16_t;
  MISER_INLINE static int place(int row) { return row % kLanes * 2 + row / kLanes; }
  MISER_INLINE static Float read(const std::byte* line, int v) {
    return as<Float>(v == 0 ? load<Bits>(line) << 16 : load<Bits>(line) & 0xffff0000);
  }
};

MISER_INLINE Float add_product(Float sum, const float* a, Float line) { return multiply_add(splat(*a), line, sum); }
// Two 16-bit words stand in the place of each float.
MISER_INLINE Int add_product(Int sum, const float* a, Bits line) {
  return add_word_dot(sum, load<uint32_t>(a) + Bits{}, line);
}

// Where to ask for memory that is needed later.
template <int Streams>
struct Ahead {
  const std::byte* at[Streams];
};

// sums[row][v] += a[row][k] * lines[k][v] for k below `depth`, while asking for as many bytes as it reads from `ahead`.
template <class Element, int LineElements, int Streams, class Sum, int Rows, int Vectors>
MISER_INLINE void line_tile(const float* a, int64_t stride, const std::byte* lines, int depth, Ahead<Streams> ahead,
                            Sum (&sums)[Rows][Vectors]) {
  constexpr int kLineBytes = LineElements * sizeof(typename Element::Stored);
  constexpr int kShare = Vectors * kLanes * sizeof(typename Element::Stored) * (__is_same(Sum, Int) ? 2 : 1) / Streams;
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, lines += kLineBytes) {
    MISER_UNROLL
    for (const std::byte*& at : ahead.at) {
      MISER_UNROLL
      for (int byte = 0; byte < kShare; byte += 64) fetch<(Streams > 1 ? kStreamCache : Cache::first)>(at + byte);
      at += kShare;
    }
    // The shorter side stays in registers while the longer passes.
    MISER_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int row = Rows < Vectors ? i % Rows : i / Vectors;
      const int v = Rows < Vectors ? i / Rows : i % Vectors;
      sums[row][v] = add_product(sums[row][v], a + row * stride + k, Element::read(lines, v));
    }
  }
}

template <int Rows, int Vectors>
MISER_INLINE void store_tile(float* to, int64_t stride, const Float (&sums)[Rows][Vectors]) {
  MISER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    MISER_UNROLL
    for (int v = 0; v < Vectors; ++v) store(to + row * stride + v * kLanes, sums[row][v]);
  }
}

template <int Rows = kFloatRows, class Tile>
MISER_INLINE void call_tile(int rows, int first, const Tile& tile) {
  if (rows == Rows) {
    tile.template operator()<Rows>(first);
  } else if constexpr (Rows > 1) {
    call_tile<Rows - 1>(rows, first, tile);
  }
}

// Covers `count` rows with tiles of about equal height, calling tile<height>(first row).
template <class Tile>
MISER_INLINE void for_each_tile(int count, const Tile& tile) {
  for (int first = 0, tiles = (count + kFloatRows - 1) / kFloatRows; tiles > 0; --tiles) {
    const int rows = (count - first + tiles - 1) / tiles;
    call_tile(rows, first, tile);
    first += rows;
  }
}

template <class Element>
MISER_INLINE std::byte* first_line(const Panel& panel, int64_t offset = 0) {
  return panel.data + (panel.index + offset) * panel.cols * kPanelRows * sizeof(typename Element::Stored);
}

template <class Element>
void pack_floats(const std::byte* source, const Panel& panel, int row) {
  using Stored = typename Element::Stored;
  Stored* const column = reinterpret_cast<Stored*>(first_line<Element>(panel)) + Element::place(row);
  for (int64_t k = 0; k < panel.cols; ++k) column[k * kPanelRows] = load<Stored>(source + k * sizeof(Stored));
}

template <class Element>
void unpack_floats(const Panel& panel, int row, float* out) {
  const std::byte* line = first_line<Element>(panel);
  for (int k = 0; k < panel.cols; ++k, line += kPanelRows * sizeof(typename Element::Stored)) {
    out[k] = Element::read(line, row / kLanes)[row % kLanes];
  }
}

template <class Element>
void multiply_floats(const PanelProduct& product) {
  const std::byte* const lines = first_line<Element>(product.panel);
  for_each_tile(product.tokens, [&]<int Rows>(int first) {
    // A lone tile waits for memory, and looks a little ahead. The last of several fetches the next panel.
    const bool fetch_next = first > 0 && first + Rows == product.tokens;
    Float sums[Rows][2] = {};
    line_tile<Element, kPanelRows>(product.floats + first * product.stride, product.stride, lines, product.panel.cols,
                                   Ahead<1>{fetch_next ? first_line<Element>(product.panel, 1) : lines + 2048}, sums);
    store_tile(product.sums + first * kPanelRows, kPanelRows, sums);
  });
}

}  // namespace miser::compute::MISER_ISA
