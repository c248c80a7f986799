// float16 and bfloat16 as storage: they load as float and store with rounding to nearest even.
#pragma once

#include "vec.hpp"

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace popsparse_py::cpu {
namespace {

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

using Words = Vec<std::uint32_t>;
using HalfWords = VectorOf<std::uint16_t, kLanes<float>>::type;

POPSPARSE_INLINE HalfWords loadHalfWords(const void *from) {
  HalfWords bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

POPSPARSE_INLINE Words widen(HalfWords bits) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

POPSPARSE_INLINE Vec<float> load(const BFloat16 *from) {
  return bitCast<Vec<float>>(widen(loadHalfWords(from)) << 16);
}

/// In the low half of each word.
POPSPARSE_INLINE Words roundToBFloat16(Vec<float> x) {
  const Words bits = bitCast<Words>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

POPSPARSE_INLINE void store(BFloat16 *to, Vec<float> x) {
#if defined(__AVX512BF16__)
  const auto half = _mm512_cvtneps_pbh(x);
#else
  const auto half = __builtin_convertvector(roundToBFloat16(x), HalfWords);
#endif
  std::memcpy(to, &half, sizeof half);
}

POPSPARSE_INLINE Vec<float> load(const Float16 *from) {
  const HalfWords half = loadHalfWords(from);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(half));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(half));
#elif defined(__aarch64__) && POPSPARSE_VECTOR_BYTES == 16
  return __builtin_convertvector(bitCast<VectorOf<__fp16, 4>::type>(half), Vec<float>);
#else
  const Words bits = widen(half), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + ((127 - 15) << 23),
              special = magnitude << 13 | 0x7f800000;
  // A subnormal's count of 2^-24, placed in the mantissa of 0.5, whose last bit is worth as much.
  const Words subnormal = bitCast<Words>(bitCast<Vec<float>>(magnitude | 0x3f000000) - 0.5f);
  const Words value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
  return bitCast<Vec<float>>(value | (bits & 0x8000) << 16);
#endif
}

POPSPARSE_INLINE void store(Float16 *to, Vec<float> x) {
#if defined(__AVX512F__)
  const auto half = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  const auto half = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__) && POPSPARSE_VECTOR_BYTES == 16
  const auto half = __builtin_convertvector(x, VectorOf<__fp16, 4>::type);
#else
  const Words bits = bitCast<Words>(x), magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = bitCast<Words>(bitCast<Vec<float>>(magnitude) + 0.5f) - 0x3f000000;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words value = magnitude < 0x38800000   ? subnormal
                      : magnitude < 0x47800000 ? normal
                                               : special;
  const auto half = __builtin_convertvector(value | (bits >> 16 & 0x8000), HalfWords);
#endif
  std::memcpy(to, &half, sizeof half);
}

template <class From, class To> POPSPARSE_INLINE void copyOne(const From *from, To *to) {
  if constexpr (std::is_same_v<From, To>) {
    *to = *from;
  } else {
    const From source[kLanes<float>] = {*from};
    To target[kLanes<float>];
    store(target, load(source));
    *to = target[0];
  }
}

/// A row of a narrow block is less than a vector.
template <class From, class To> POPSPARSE_INLINE void copyFour(const From *from, To *to) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, 4 * sizeof *to);
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    VectorOf<std::uint16_t, 4>::type bits;
    std::memcpy(&bits, from, sizeof bits);
    const auto wide = __builtin_convertvector(bits, VectorOf<std::uint32_t, 4>::type) << 16;
    std::memcpy(to, &wide, sizeof wide);
  } else {
    From source[kLanes<float>] = {};
    To target[kLanes<float>];
    std::memcpy(source, from, 4 * sizeof *from);
    store(target, load(source));
    std::memcpy(to, target, 4 * sizeof *to);
  }
}

} // namespace
} // namespace popsparse_py::cpu
