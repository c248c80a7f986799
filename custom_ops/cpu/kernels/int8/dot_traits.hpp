// int8 as an operand. Sums are exact, so every instruction set gives the same bits.
#pragma once

#include "../simd/register_tile.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <immintrin.h>
#endif

namespace popsparse_py::cpu {
namespace {

// A word holds four bytes, or two shorts where x86 has no VNNI: its older product of bytes
// saturates. VNNI takes one side as unsigned, so there the inputs are stored with an offset.
#if defined(__aarch64__) && POPSPARSE_VECTOR_BYTES == 16
#define POPSPARSE_INT8_BY_NEON
using Integer = std::int8_t;
constexpr int kInputOffset = 0;
#elif !defined(__AVX512VNNI__) && !defined(__AVXVNNI__) &&                                         \
    (defined(__AVX2__) || (defined(__SSE2__) && POPSPARSE_VECTOR_BYTES == 16))
#define POPSPARSE_INT8_BY_SHORTS
using Integer = std::int16_t;
constexpr int kInputOffset = 0;
#else
using Integer = std::int8_t;
constexpr int kInputOffset = 128;
#endif

struct IntWord {
  Integer elements[4 / sizeof(Integer)];
};

/// The sums are unsigned, since those with an offset may wrap around before it is taken out.
template <> struct WordTraits<IntWord> {
  using Sum = std::uint32_t;
  static constexpr Index kElements = 4 / sizeof(Integer);
};

/// A product of shorts needs a register of its own before it is added.
using IntTile =
    std::conditional_t<kRegisters == 16 && sizeof(Integer) == 2, TileShape<6, 2>, BlockTile>;

POPSPARSE_INLINE Words load(const IntWord *from) { return loadWords(from); }
POPSPARSE_INLINE void store(IntWord *to, Words x) { storeWords(to, x); }

/// Adds to each lane the dot product of its words.
POPSPARSE_INLINE Words addDots(Words sum, Words weights, Words inputs) {
#if defined(POPSPARSE_INT8_BY_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(inputs)));
#elif defined(POPSPARSE_INT8_BY_NEON)
  // No input is -128, so two products fit in a short.
  const int8x16_t a = int8x16_t(weights), b = int8x16_t(inputs);
  const int16x8_t halves =
      vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return Words(vpadalq_s16(int32x4_t(sum), halves));
#elif defined(POPSPARSE_INT8_BY_SHORTS)
#if defined(__AVX512BW__)
  sum += Words(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
#elif defined(__AVX2__)
  sum += Words(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
#else
  sum += Words(_mm_madd_epi16(__m128i(weights), __m128i(inputs)));
#endif
  asm("" : "+v"(sum)); // or the compiler reorders the additions, and runs out of registers
  return sum;
#elif defined(__AVX512VNNI__)
  // Around the intrinsic, GCC copies each sum, and then spills a tile that fills the registers.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  return sum;
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
  return sum;
#else // an emulation of VNNI
  for (int shift = 0; shift < 32; shift += 8)
    sum += (inputs << shift >> 24) * Words(IntVec<float>(weights << shift) >> 24);
  return sum;
#endif
}

POPSPARSE_INLINE Words madd(Words sum, IntWord weights, Words inputs) {
  return addDots(sum, splat(bitCast<std::uint32_t>(weights)), inputs);
}

/// Adds what the inputs' offset contributes to the dot products with these weights.
POPSPARSE_INLINE Words addOffsets(Words sum, Words weights) {
  return kInputOffset ? addDots(sum, weights, splat(0x01010101u * kInputOffset)) : sum;
}

/// Copies so many stored weights into words.
template <int Count> POPSPARSE_INLINE void copyWeights(const std::int8_t *from, void *to) {
#if defined(POPSPARSE_INT8_BY_SHORTS) && defined(__AVX512BW__)
  if constexpr (Count == 32) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(from));
    return _mm512_storeu_si512(to, _mm512_cvtepi8_epi16(bytes));
  }
#endif
#if defined(POPSPARSE_INT8_BY_SHORTS) && defined(__AVX2__)
  if constexpr (Count >= 4 && Count <= 16) { // GCC would take several instructions
    __m128i bytes = {};
    std::memcpy(&bytes, from, Count);
    if constexpr (Count == 16)
      return _mm256_storeu_si256(static_cast<__m256i *>(to), _mm256_cvtepi8_epi16(bytes));
    const __m128i shorts = _mm_cvtepi8_epi16(bytes);
    return void(std::memcpy(to, &shorts, lesser(2 * Count, sizeof shorts)));
  }
#endif
  typename VectorOf<std::int8_t, Count>::type stored;
  std::memcpy(&stored, from, Count);
  const auto widened = __builtin_convertvector(stored, typename VectorOf<Integer, Count>::type);
  std::memcpy(to, &widened, sizeof widened);
}

/// How many weights a vector holds.
constexpr Index kVectorWeights = kLanes<IntWord> * kElementsOf<IntWord>;

POPSPARSE_INLINE Words loadWeights(const std::int8_t *from) {
  Words words;
  copyWeights<kVectorWeights>(from, &words);
  return words;
}

} // namespace
} // namespace popsparse_py::cpu
