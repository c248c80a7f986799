// The two inner loops that do nearly all the arithmetic, on words `W` with sums `T`.
#pragma once

#include "bf16_dot.hpp"

namespace popsparse_py::cpu {
namespace {

/// Rows x Vectors accumulators, which with one row of the right operand fill the registers.
template <int RowCount, int VectorCount> struct TileShape {
  static constexpr int kRows = RowCount, kVectors = VectorCount;
  template <class T> static constexpr Index kWidth = VectorCount * kLanes<T>;
};

/// For small dense products: inside attention, and SDDMM's blocks.
using DenseTile =
    std::conditional_t<kRegisters == 16, TileShape<6, 2>,
                       std::conditional_t<kVectorBytes == 64, TileShape<8, 2>, TileShape<6, 4>>>;
/// For SpMM. Its height divides the usual block sizes.
using BlockTile = std::conditional_t<kRegisters == 16, TileShape<4, 3>, TileShape<4, 4>>;
/// For when a wider one would be mostly padding.
using NarrowTile = TileShape<8, 1>;
/// For single rows: wide enough to hide the latency of a multiply-add.
using RowTile = TileShape<1, 8>;

/// A longer sum in one float accumulator would be less accurate than torch's.
constexpr Index kLongestSum = 256;

/// A left operand, whose elements are broadcast.
template <class T> struct Scalars {
  const T *data;
  Index rowStride, depthStride;
  T operator()(Index row, Index k) const { return data[row * rowStride + k * depthStride]; }
};

/// A right operand, with evenly spaced rows.
template <class T> struct StridedRows {
  const T *data;
  Index stride;
  const T *operator()(Index k) const { return data + k * stride; }
};

/// An operand or a result whose rows lie anywhere, from `column` on.
template <class T, class Element = const T> struct ListedRows {
  Element *const *rows;
  Index column = 0;
  Element *operator()(Index row) const { return rows[row] + column; }
  T operator()(Index row, Index k) const { return rows[row][column + k]; }
};

/// c = a @ b, or c += a @ b. `a(row, k)` is an element; `b(k)` and `c(row)` point to rows.
template <int Rows, int Vectors, class T, class Left, class RightRows, class ResultRows>
POPSPARSE_INLINE void multiplyTile(Left a, RightRows b, Index depth, ResultRows c,
                                   bool accumulate) {
  Vec<T> sums[Rows][Vectors] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    const auto *row = b(k);
    decltype(load(row)) right[Vectors];
    POPSPARSE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      right[v] = load(row + v * kLanes<T>);
    POPSPARSE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto left = a(r, k);
      POPSPARSE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] = madd(sums[r][v], left, right[v]);
    }
  }
  POPSPARSE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    POPSPARSE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      T *target = c(r) + v * kLanes<T>;
      store(target, accumulate ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int Rows, int Vectors, class W, class RightRows>
POPSPARSE_INLINE void multiplyTile(Scalars<W> a, RightRows b, Index depth, SumOf<W> *c,
                                   Index cStride, bool accumulate) {
  const auto results = [=](Index row) __attribute__((always_inline)) { return c + row * cStride; };
  multiplyTile<Rows, Vectors, SumOf<W>>(a, b, depth, results, accumulate);
}

/// The last two tiles share what is left, so that neither is thin.
template <class Shape> constexpr Index firstTileRows(Index rows) {
  return rows > Shape::kRows && rows < 2 * Shape::kRows ? (rows + 1) / 2
                                                        : lesser(rows, Shape::kRows);
}

/// The same for any number of rows.
template <class Shape, class W, class RightRows>
__attribute__((noinline)) void multiplyRows(Index rows, Scalars<W> a, RightRows b, Index depth,
                                            SumOf<W> *c, Index cStride, bool accumulate) {
  while (rows > 0) {
    const Index height = firstTileRows<Shape>(rows);
    withConstant<Shape::kRows>(height, [&](auto constant) __attribute__((always_inline)) {
      multiplyTile<decltype(constant)::value, Shape::kVectors>(a, b, depth, c, cStride, accumulate);
    });
    a.data += height * a.rowStride;
    c += height * cStride;
    rows -= height;
  }
}

/// The same for `width` columns, where the rows of both `a` and `c` are listed. It calls
/// `before(rows)` for the rows of each tile, which is the moment to prefetch for later ones.
template <class Shape, class W, class Before, class T = SumOf<W>>
__attribute__((noinline)) void multiplyListed(Index rows, ListedRows<W> a, StridedRows<W> b,
                                              Index depth, ListedRows<T, T> c, Index width,
                                              bool accumulate, Before before) {
  for (Index done = 0; done < rows;) {
    const Index height = firstTileRows<Shape>(rows - done);
    before(Range{done, done + height});
    withConstant<Shape::kRows>(height, [&](auto constant) __attribute__((always_inline)) {
      for (Index n = 0; n < width; n += Shape::template kWidth<T>)
        multiplyTile<decltype(constant)::value, Shape::kVectors, T>(
            ListedRows<W>{a.rows + done, a.column}, StridedRows<W>{b.data + n, b.stride}, depth,
            ListedRows<T, T>{c.rows + done, c.column + n}, accumulate);
    });
    done += height;
  }
}

/// The dot products of `x` with one row for each lane; `depth` is a multiple of the lanes.
template <class W, class Rows, class T = SumOf<W>>
POPSPARSE_INLINE Vec<T> dotEach(const W *x, Rows row, Index depth) {
  constexpr int lanes = kLanes<T>;
  decltype(row(0)) rows[lanes];
  POPSPARSE_UNROLL
  for (int n = 0; n < lanes; ++n)
    rows[n] = row(n);
  Vec<T> total = {};
  for (Index start = 0; start < depth; start += kLongestSum * lanes) {
    Vec<T> sums[lanes] = {};
    for (Index k = start, end = lesser(depth, k + kLongestSum * lanes); k < end; k += lanes) {
      const auto shared = load(x + k);
      POPSPARSE_UNROLL
      for (int n = 0; n < lanes; ++n)
        sums[n] = madd(sums[n], shared, load(rows[n] + k));
    }
    total += sumEach<T>(sums);
  }
  return total;
}

} // namespace
} // namespace popsparse_py::cpu
