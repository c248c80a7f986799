// bfloat16 as an operand: two neighbours along the sum make a word, and one instruction multiplies
// both and adds them to a float.
#pragma once

#include "dot_traits.hpp"

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

namespace popsparse_py::cpu {
namespace {

struct Pair {
  BFloat16 even, odd;
};

template <> struct WordTraits<Pair> {
  using Sum = float;
  static constexpr Index kElements = 2;
};

POPSPARSE_INLINE WordVec<Pair> load(const Pair *from) { return {loadWords(from)}; }

/// The instructions take subnormal numbers as zero.
POPSPARSE_INLINE Vec<float> madd(Vec<float> sum, WordVec<Pair> left, WordVec<Pair> right) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, __m512bh(left.bits), __m512bh(right.bits));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(left.bits), vreinterpretq_bf16_u32(right.bits));
#else // an emulation, for the tests
  const auto number = [](Words bits) __attribute__((always_inline)) {
    const Words isNormal = Words(IntVec<float>(-(bits & 0x7f800000)) >> 31);
    return Vec<float>(bits & isNormal & 0xffff0000);
  };
  return sum + number(left.bits) * number(right.bits) +
         number(left.bits << 16) * number(right.bits << 16);
#endif
}

POPSPARSE_INLINE Vec<float> madd(Vec<float> sum, Pair left, WordVec<Pair> right) {
  return madd(sum, WordVec<Pair>{splat(bitCast<std::uint32_t>(left))}, right);
}

/// The pairs of neighbours in a run.
POPSPARSE_INLINE Words pairsAlong(const BFloat16 *run) { return loadWords(run); }

POPSPARSE_INLINE Words pairsAlong(Vec<float> first, Vec<float> second) {
#if defined(__AVX512BF16__)
  return Words(_mm512_cvtne2ps_pbh(second, first));
#else
  const Words low = roundToBFloat16(first), high = roundToBFloat16(second);
  return everySecond<std::uint32_t, 0>(low, high) | everySecond<std::uint32_t, 1>(low, high) << 16;
#endif
}

POPSPARSE_INLINE Words pairsAlong(const float *run) {
  return pairsAlong(load(run), load(run + kLanes<float>));
}

template <std::size_t... Lane>
POPSPARSE_INLINE Vec<std::int16_t> alternateHalves(Vec<std::int16_t> x,
                                                   std::index_sequence<Lane...>) {
  return shuffle<std::int16_t, (Lane / 2 + Lane % 2 * sizeof...(Lane) / 2)...>(x, x);
}

/// The pairs of one element from each of two runs.
POPSPARSE_INLINE Words pairsAcross(const BFloat16 *even, const BFloat16 *odd) {
  return widen(loadHalfWords(even)) | widen(loadHalfWords(odd)) << 16;
}

POPSPARSE_INLINE Words pairsAcross(const float *even, const float *odd) {
#if defined(__AVX512BF16__)
  const auto both = Vec<std::int16_t>(_mm512_cvtne2ps_pbh(load(odd), load(even)));
  return Words(alternateHalves(both, std::make_index_sequence<2 * kLanes<Pair>>{}));
#else
  return roundToBFloat16(load(even)) | roundToBFloat16(load(odd)) << 16;
#endif
}

struct Extent {
  Index rows, cols;
};

/// Stores what `fetch(row, col)` gives, a vector along a row, for whole vectors only. One
/// of the strides is 1.
template <class Fetch>
POPSPARSE_INLINE Extent storePairs(Extent all, const Fetch &fetch, Pair *to, Index toRow,
                                   Index toCol) {
  constexpr Index lanes = kLanes<Pair>;
  const Extent whole = {toCol == 1 ? all.rows : all.rows / lanes * lanes, all.cols / lanes * lanes};
  for (Index r = 0; r < whole.rows && toCol == 1; ++r)
    for (Index c = 0; c < whole.cols; c += lanes)
      storeWords(to + r * toRow + c, fetch(r, c));
  for (Index r = 0; r < whole.rows && toCol != 1; r += lanes)
    for (Index c = 0; c < whole.cols; c += lanes) {
      Words square[lanes];
      POPSPARSE_UNROLL
      for (int n = 0; n < lanes; ++n)
        square[n] = fetch(r + n, c);
      transpose<std::uint32_t>(square);
      POPSPARSE_UNROLL
      for (int n = 0; n < lanes; ++n)
        storeWords(to + (c + n) * toCol + r, square[n]);
    }
  return whole;
}

/// The n-th pair of a line of `from` goes to to[line * toLine + n * toWord]. A last element alone
/// is paired with zero.
template <class Element>
void pairUp(const Element *from, Index fromLine, Index fromDepth, Index lines, Index depth,
            Pair *to, Index toLine, Index toWord) {
  const auto along = [=](Index line, Index word) __attribute__((always_inline)) {
    return pairsAlong(from + line * fromLine + 2 * word);
  };
  const auto across = [=](Index word, Index line) __attribute__((always_inline)) {
    return pairsAcross(from + line + 2 * word * fromDepth,
                       from + line + (2 * word + 1) * fromDepth);
  };
  Extent done = {0, 0}; // lines and words
  if (fromDepth == 1) {
    done = storePairs({lines, depth / 2}, along, to, toLine, toWord);
  } else if (fromLine == 1) {
    done = storePairs({depth / 2, lines}, across, to, toWord, toLine);
    std::swap(done.rows, done.cols);
  }
  for (Index line = 2 * done.cols == depth ? done.rows : 0; line < lines; ++line)
    for (Index word = line < done.rows ? done.cols : 0; 2 * word < depth; ++word) {
      const Element *const even = from + line * fromLine + 2 * word * fromDepth;
      Pair pair = {};
      copyOne(even, &pair.even);
      if (2 * word + 1 < depth)
        copyOne(even + fromDepth, &pair.odd);
      to[line * toLine + word * toWord] = pair;
    }
}

/// From bfloat16, or from floats, which are rounded.
inline void pairUp(const Matrix &from, Index lines, Index depth, Pair *to, Index toLine,
                   Index toWord) {
  if (from.dtype == DType::BFloat16)
    pairUp(static_cast<const BFloat16 *>(from.data) + from.offset, from.rowStride, from.colStride,
           lines, depth, to, toLine, toWord);
  else
    pairUp(static_cast<const float *>(from.data) + from.offset, from.rowStride, from.colStride,
           lines, depth, to, toLine, toWord);
}

inline void packLeft(const Matrix &from, Index rows, Index depth, Pair *to, Index stride,
                     Index paddedWords = 0) {
  const Index words = wordsFor<Pair>(depth);
  for (Index r = 0; r < rows && words < paddedWords; ++r)
    zero(to + r * stride + words, paddedWords - words);
  pairUp(from, rows, depth, to, stride, 1);
}

inline void packRight(const Matrix &from, Index depth, Index cols, Pair *to, Index stride,
                      Index paddedCols = 0) {
  for (Index word = 0; 2 * word < depth && cols < paddedCols; ++word)
    zero(to + word * stride + cols, paddedCols - cols);
  pairUp(from.transposed(), cols, depth, to, 1, stride);
}

/// Rounds a run of floats in scratch. It may overrun both by a vector of pairs.
POPSPARSE_INLINE void narrowRun(const float *from, Index count, Pair *to) {
  for (Index word = 0; 2 * word < count; word += kLanes<Pair>)
    storeWords(to + word, pairsAlong(from + 2 * word));
}

/// Floats in scratch as an operand with the same stride: they themselves, or a copy in pairs.
template <class W> class AsWords {
public:
  explicit AsWords(Index capacity) : copy_(kIsPlain<W> ? 0 : capacity) {}

  /// `depth` is a whole number of vectors of words.
  const W *left(const SumOf<W> *from, [[maybe_unused]] Index rows, [[maybe_unused]] Index depth,
                [[maybe_unused]] Index stride) {
    if constexpr (!kIsPlain<W>)
      for (Index r = 0; r < rows; ++r)
        narrowRun(from + r * stride, depth, copy_ + r * stride);
    return note(from);
  }

  const W *right(const SumOf<W> *from, [[maybe_unused]] Index depth, [[maybe_unused]] Index cols,
                 [[maybe_unused]] Index stride) {
    if constexpr (!kIsPlain<W>)
      pairUp(from, 1, stride, cols, depth, copy_, 1, stride);
    return note(from);
  }

  const W *latest() const { return latest_; }

private:
  const W *note([[maybe_unused]] const SumOf<W> *floats) {
    if constexpr (kIsPlain<W>)
      return latest_ = floats;
    else
      return latest_ = copy_;
  }

  const Buffer<W> copy_;
  const W *latest_ = nullptr;
};

} // namespace
} // namespace popsparse_py::cpu
