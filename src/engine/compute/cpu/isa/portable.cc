// For any CPU: only what the compiler can do with the architecture's baseline.

#include "core/base/half.h"

#define MISER_ISA portable
#define MISER_LANES 4
#include "engine/compute/cpu/generic/vectors.h"

namespace miser::compute::portable {

inline constexpr int kRegisters = 16;
inline constexpr int kTileVectors = 1;
inline constexpr int kTileTokens = 1;
inline constexpr int kFloatRows = 4;
inline constexpr Cache kStreamCache = Cache::first;
inline constexpr bool kSignedWeights = false;
inline constexpr bool kPairsSaturate = false;
inline constexpr bool kFastWords = false;

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Words = uint16_t __attribute__((vector_size(kVectorBytes)));
using SignedWords = int16_t __attribute__((vector_size(kVectorBytes)));

template <class T>
MISER_INLINE void conceal(T& value) {
#if defined(__x86_64__)
  asm volatile("" : "+x"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+m"(value));
#endif
}

// A single product fits 16 bits.
MISER_INLINE Int add_dot(Int sum, Bits weights, Bits activations) {
  const auto add = [&](Words codes, Words high_bytes) {
    const auto products = as<Bits>(as<SignedWords>(codes) * (as<SignedWords>(high_bytes) >> 8));
    sum += (as<Int>(products << 16) >> 16) + (as<Int>(products) >> 16);
  };
  add(as<Words>(weights) & 0xff, as<Words>(activations) << 8);
  add(as<Words>(weights) >> 8, as<Words>(activations));
  return sum;
}

// Unsigned, since the words of a NaN are arbitrary and their sums may wrap.
MISER_INLINE Int add_word_dot(Int sum, Bits a, Bits b) {
  const auto high_products = [](Bits x, Bits y) { return as<Bits>((as<Int>(x) >> 16) * (as<Int>(y) >> 16)); };
  return as<Int>(as<Bits>(sum) + high_products(a, b) + high_products(a << 16, b << 16));
}

MISER_INLINE Bits to_words(Int low, Int high) {
  return (as<Bits>(Int{low[0], low[2], high[0], high[2]}) & 0xffff) | as<Bits>(Int{low[1], low[3], high[1], high[3]})
                                                                          << 16;
}

MISER_INLINE Bits load_i8_as_words(const void* from) {
  using Eight = int8_t __attribute__((vector_size(2 * kLanes)));
  return as<Bits>(__builtin_convertvector(load<Eight>(from), SignedWords));
}

MISER_INLINE Float multiply_add(Float a, Float b, Float c) { return a * b + c; }

// For values below 2^22: adding 1.5 * 2^23 rounds to an integer, in the low bits.
MISER_INLINE Int round_to_int(Float value) { return as<Int>(as<Bits>(value + 0x1.8p23F) << 9 ^ 0x80000000) >> 9; }

template <class V>
MISER_INLINE auto largest_lane(V value) {
  return larger(larger(value[0], value[1]), larger(value[2], value[3]));
}

MISER_INLINE float lane_sum(Float value) { return (value[0] + value[1]) + (value[2] + value[3]); }

// As base::f16_to_float, on a vector.
MISER_INLINE Float load_f16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Bits bits = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits rest = (bits & 0x7fff) << 13;
  const auto finite = as<Bits>(as<Float>(rest) * 0x1p112F);
  return as<Float>((bits & 0x8000) << 16 | ((bits & 0x7c00) == 0x7c00 ? rest | 0x7f800000 : finite));
}

MISER_INLINE void store_f16(void* to, Float value) {
  for (int lane = 0; lane < kLanes; ++lane) store(static_cast<uint16_t*>(to) + lane, base::float_to_f16(value[lane]));
}

using NarrowInt = int8_t __attribute__((vector_size(kLanes)));
MISER_INLINE Int load_i8(const void* from) { return __builtin_convertvector(load<NarrowInt>(from), Int); }
MISER_INLINE void store_i8(void* to, Int value) { store(to, __builtin_convertvector(value, NarrowInt)); }

inline Bits look_up(const uint8_t* table, Bits indices) {
  auto bytes = as<Bytes>(indices);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = table[bytes[i]];
  return as<Bits>(bytes);
}

}  // namespace miser::compute::portable

#include "engine/compute/cpu/generic/wide_dot.h"
// After every primitive.
#include "engine/compute/cpu/generic/table.h"
