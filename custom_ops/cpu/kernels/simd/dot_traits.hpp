// Traits of packed dot-product operands. A *word* is what one lane takes in one step of a sum:
// a float, or for a dot-product instruction a few neighbouring elements in 32 bits.
#pragma once

#include "../common/matrix.hpp"

namespace popsparse_py::cpu {
namespace {

/// Another kind of word specialises this, and has a `load` and a `madd` of its own.
template <class W> struct WordTraits {
  using Sum = W;
  static constexpr Index kElements = 1;
};

template <class W> using SumOf = typename WordTraits<W>::Sum;
template <class W> constexpr Index kElementsOf = WordTraits<W>::kElements;
template <class W> constexpr bool kIsPlain = kElementsOf<W> == 1;
template <class W> constexpr Index wordsFor(Index elements) {
  return kIsPlain<W> ? elements : ceilDiv(elements, kElementsOf<W>);
}

/// What some words hold of `total` elements.
template <class W> constexpr Range elementsOf(Range words, Index total) {
  return {words.begin * kElementsOf<W>, lesser(words.end * kElementsOf<W>, total)};
}

/// `left` is a word for all lanes, or a vector of them.
template <class V, class Left> POPSPARSE_INLINE V madd(V sum, Left left, V right) {
  return sum + left * right;
}

/// A vector of words that are not floats.
template <class W> struct WordVec {
  Words bits;
};

typedef Words LooseWords __attribute__((aligned(1), may_alias));

POPSPARSE_INLINE Words loadWords(const void *from) {
  return *static_cast<const LooseWords *>(from);
}
POPSPARSE_INLINE void storeWords(void *to, Words x) { *static_cast<LooseWords *>(to) = x; }

/// [rows][depth] as a left operand, [rows][words], with zeros up to `paddedWords`.
template <class T>
void packLeft(const Matrix &from, Index rows, Index depth, T *to, Index stride,
              Index paddedWords = 0) {
  pack(from, rows, depth, to, stride, paddedWords);
}

/// [depth][cols] as a right operand, [words][cols], with zeros up to `paddedCols`.
template <class T>
void packRight(const Matrix &from, Index depth, Index cols, T *to, Index stride,
               Index paddedCols = 0) {
  pack(from, depth, cols, to, stride, paddedCols);
}

template <class T> Matrix inScratch(const T *data, Index stride) {
  return {const_cast<T *>(data), kDType<T>, 0, stride, 1};
}

} // namespace
} // namespace popsparse_py::cpu
