// The vector type, from the compiler's generic vectors, and the operations on it.
#pragma once

#include "../common/support.hpp"

#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace popsparse_py::cpu {
namespace {

constexpr int kVectorBytes = POPSPARSE_VECTOR_BYTES;
#if defined(__aarch64__) || POPSPARSE_VECTOR_BYTES == 64
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int Count> struct VectorOf {
  typedef T type __attribute__((vector_size(Count * sizeof(T))));
};

template <class T> constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T> using Vec = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using IntOf = std::conditional_t<sizeof(T) == 8, std::int64_t,
                                 std::conditional_t<sizeof(T) == 4, std::int32_t, std::int16_t>>;
template <class T> using IntVec = Vec<IntOf<T>>;

template <class T> constexpr T kInfinity = __builtin_inf();
template <class T> constexpr T kLowest = sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;

template <class To, class From> POPSPARSE_INLINE To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> POPSPARSE_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }

// The half types have overloads of their own, and GCC 9 fails on a mere mention of their vectors.
template <class T> using IfArithmetic = std::enable_if_t<std::is_arithmetic_v<T>>;

template <class T, class = IfArithmetic<T>> POPSPARSE_INLINE Vec<T> load(const T *from) {
  typedef Vec<T> Unaligned __attribute__((aligned(sizeof(T))));
  return *reinterpret_cast<const Unaligned *>(from);
}

template <class T, class = IfArithmetic<T>> POPSPARSE_INLINE void store(T *to, Vec<T> x) {
  typedef Vec<T> Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned *>(to) = x;
}

/// A NaN in `a` is passed over.
template <class V> POPSPARSE_INLINE V larger(V a, V b) { return a > b ? a : b; }

template <class T, std::size_t... Lane>
POPSPARSE_INLINE IntVec<T> laneBits(std::index_sequence<Lane...>) {
  return IntVec<T>{IntOf<T>(1) << Lane...};
}

template <class T, std::size_t... Lane>
POPSPARSE_INLINE IntVec<T> laneNumbers(std::index_sequence<Lane...>) {
  return IntVec<T>{IntOf<T>(Lane)...};
}

/// 0, 1, 2 and so on.
template <class T> POPSPARSE_INLINE IntVec<T> laneNumbers() {
  return laneNumbers<T>(std::make_index_sequence<kLanes<T>>{});
}

/// `x` in the lanes whose bit is set, and `fill` in the others.
template <class T> POPSPARSE_INLINE Vec<T> keepLanes(std::uint64_t bits, Vec<T> x, T fill) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>)
    return _mm512_mask_blend_ps(__mmask16(bits), splat(fill), x);
#endif
  const IntVec<T> lanes = laneBits<T>(std::make_index_sequence<kLanes<T>>{});
  return (lanes & IntOf<T>(bits & 0xffff)) == lanes ? x : splat(fill);
}

constexpr double inverseFactorial(int n) {
  double result = 1;
  POPSPARSE_UNROLL
  for (; n > 1; --n)
    result /= n;
  return result;
}

/// e^x = power * (1 + fraction), where `power` is a power of two.
template <class T> struct Exponential {
  Vec<T> power, fraction;

  /// For x that neither overflows nor underflows.
  POPSPARSE_INLINE explicit Exponential(Vec<T> x) {
    constexpr bool single = sizeof(T) == 4;
    constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, degree = single ? 6 : 14;
    // Adding this leaves round(x / ln 2) + bias in the lowest bits.
    constexpr T shifter = T(3) * T(IntOf<T>(1) << (mantissa - 1)) + bias;
    const Vec<T> shifted = x * T(1.4426950408889634) + shifter;
    const Vec<T> rest = x - (shifted - shifter) * T(0.6931471805599453);
    // Taylor's series as rest * (odd terms + rest * even terms): two short chains, not one long.
    const Vec<T> square = rest * rest;
    Vec<T> odd = splat(T(inverseFactorial(degree - 1))), even = splat(T(inverseFactorial(degree)));
    POPSPARSE_UNROLL
    for (int n = degree - 2; n > 0; n -= 2) {
      odd = odd * square + T(inverseFactorial(n - 1));
      even = even * square + T(inverseFactorial(n));
    }
    fraction = (even * rest + odd) * rest;
    using Bits = Vec<std::make_unsigned_t<IntOf<T>>>;
    power = bitCast<Vec<T>>(bitCast<Bits>(shifted) << mantissa);
  }
};

/// e^x for x below 80, within about 2 ulp. It is exactly 1 at 0, and exactly 0 where it would
/// underflow.
template <class T> POPSPARSE_INLINE Vec<T> exponential(Vec<T> x) {
  const Exponential<T> e(x);
  return x < T(sizeof(T) == 4 ? -87 : -708) ? Vec<T>{} : (e.fraction + 1) * e.power;
}

/// From e^(-2|x|) - 1, which keeps its relative accuracy near 0. NaN stays NaN.
template <class T> POPSPARSE_INLINE Vec<T> hyperbolicTangent(Vec<T> x) {
  const IntVec<T> sign = bitCast<IntVec<T>>(x) & bitCast<IntVec<T>>(-Vec<T>{});
  const Vec<T> magnitude = bitCast<Vec<T>>(bitCast<IntVec<T>>(x) ^ sign);
  const Exponential<T> e(larger(splat<T>(-64), magnitude * T(-2)));
  const Vec<T> lessOne = e.fraction * e.power + (e.power - 1);
  return bitCast<Vec<T>>(bitCast<IntVec<T>>(lessOne / (-2 - lessOne)) ^ sign);
}

/// Picks lanes of `a` and, counting on, of `b`.
template <class T, std::size_t... Source> POPSPARSE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source...);
#else
  return __builtin_shuffle(a, b, IntVec<T>{IntOf<T>(Source)...});
#endif
}

template <class T, int First, std::size_t... Lane>
POPSPARSE_INLINE Vec<T> everySecond(Vec<T> a, Vec<T> b, std::index_sequence<Lane...>) {
  return shuffle<T, (2 * Lane + First)...>(a, b);
}

/// The even lanes of `a` and then of `b`, or the odd ones if `First` is 1.
template <class T, int First> POPSPARSE_INLINE Vec<T> everySecond(Vec<T> a, Vec<T> b) {
  return everySecond<T, First>(a, b, std::make_index_sequence<kLanes<T>>{});
}

/// Interleaves runs of `Run` lanes from `a` and `b`, taken from the low or the high half of each
/// group of `Group` lanes.
template <class T, int Run, int Group, bool High, std::size_t... Lane>
POPSPARSE_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::index_sequence<Lane...>) {
  return shuffle<T, (Lane / Group * Group + High * Group / 2 + Lane % Group / (2 * Run) * Run +
                     Lane % Run + Lane / Run % 2 * kLanes<T>)...>(a, b);
}

/// Transposes a square of vectors: first within 128-bit groups, where shuffles are cheapest.
template <class T, int Distance = 1> POPSPARSE_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  if constexpr (Distance < kLanes<T>) {
    constexpr int near = 16 / sizeof(T);
    constexpr bool within = Distance < near;
    constexpr int apart = within ? near / 2 / Distance : Distance;
    constexpr int run = within ? 1 : Distance, group = within ? near : 2 * Distance;
    constexpr auto lanes = std::make_index_sequence<kLanes<T>>{};
    POPSPARSE_UNROLL
    for (int n = 0; n < kLanes<T>; ++n) {
      if (n & apart)
        continue;
      const Vec<T> a = rows[n], b = rows[n + apart];
      rows[n] = interleave<T, run, group, false>(a, b, lanes);
      rows[n + apart] = interleave<T, run, group, true>(a, b, lanes);
    }
    transpose<T, 2 * Distance>(rows);
  }
}

/// Lane n of the result is the sum of the lanes of `rows[n]`, which are overwritten.
template <class T, int Distance = 1> POPSPARSE_INLINE Vec<T> sumEach(Vec<T> (&rows)[kLanes<T>]) {
  if constexpr (Distance < kLanes<T>) {
    constexpr int group = greater(16 / sizeof(T), 2 * Distance);
    constexpr auto lanes = std::make_index_sequence<kLanes<T>>{};
    POPSPARSE_UNROLL
    for (int n = 0; n < kLanes<T>; n += 2 * Distance) {
      const Vec<T> a = rows[n], b = rows[n + Distance];
      rows[n] = interleave<T, Distance, group, false>(a, b, lanes) +
                interleave<T, Distance, group, true>(a, b, lanes);
    }
    return sumEach<T, 2 * Distance>(rows);
  } else {
    return rows[0];
  }
}

/// Combines the lanes by halves, which makes a chain of four steps out of one of sixteen.
template <class T, int Count, class F>
POPSPARSE_INLINE T foldLanes(typename VectorOf<T, Count>::type x, const F &combine) {
  if constexpr (Count == 2) {
    return combine(T(x[0]), T(x[1]));
  } else {
    typename VectorOf<T, Count / 2>::type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return foldLanes<T, Count / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class T> POPSPARSE_INLINE T sumLanes(Vec<T> x) {
  return foldLanes<T, kLanes<T>>(x, [](auto a, auto b) { return a + b; });
}

/// A bit for each lane of a comparison.
template <class T> POPSPARSE_INLINE unsigned laneMask(IntVec<T> holds) {
#if defined(__AVX512DQ__)
  return sizeof(T) == 4 ? _mm512_movepi32_mask(__m512i(holds))
                        : _mm512_movepi64_mask(__m512i(holds));
#elif defined(__AVX2__)
  return sizeof(T) == 4 ? _mm256_movemask_ps(__m256(holds)) : _mm256_movemask_pd(__m256d(holds));
#else
  return unsigned(sumLanes<IntOf<T>>(holds & laneBits<T>(std::make_index_sequence<kLanes<T>>{})));
#endif
}

/// Appends `first + n` for each lane n whose bit is set, and returns the new end. It may write a
/// whole vector.
template <class T>
POPSPARSE_INLINE std::int32_t *appendLanes(unsigned bits, std::int32_t first, std::int32_t *to) {
#if defined(__AVX512F__)
  const __m512i numbers = __m512i(laneNumbers<float>() + first);
  store(to, Vec<std::int32_t>(_mm512_maskz_compress_epi32(bits, numbers)));
  return to + __builtin_popcount(bits);
#else
  POPSPARSE_UNROLL
  for (int n = 0; n < kLanes<T>; ++n)
    *to = first + n, to += bits >> n & 1;
  return to;
#endif
}

template <class T> POPSPARSE_INLINE T largestLane(Vec<T> x) {
  return foldLanes<T, kLanes<T>>(x, [](auto a, auto b) { return larger(a, b); });
}

} // namespace
} // namespace popsparse_py::cpu
