// Packed rows times a dense matrix that is read only once: where it lies if the rows are few, and
// otherwise through a copy small enough to stay in L2.
#pragma once

#include "../common/matrix.hpp"
#include "../simd/register_tile.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kMostRowsInPlace = 8;
constexpr Index kPieceRows = 128, kPieceColumns = 256; // of the copy
/// How many rows of b are read side by side. More would evict each other from L1.
template <class T> constexpr int kRowsAtOnce = lesser(kLanes<T>, 8);

/// Some rows in scratch.
template <class T> struct PackedRows {
  T *data;
  Index count, stride;

  PackedRows from(Index column) const { return {data + column, count, stride}; }
};

/// sums += a @ b, for rows of b that are `stride` apart. Both sizes are multiples of the lanes.
template <class T, class Element>
void addByRows(PackedRows<T> a, const Element *b, Index stride, Index depth, Index columns,
               PackedRows<T> sums) {
  constexpr int step = kRowsAtOnce<T>;
  for (Index k = 0; k < depth; k += step) {
    for (Index c = 0; c < columns; c += kLanes<T>) {
      Vec<T> right[step];
      POPSPARSE_UNROLL
      for (int n = 0; n < step; ++n)
        right[n] = load(b + (k + n) * stride + c);
      for (Index r = 0; r < a.count; ++r) {
        const T *left = a.data + r * a.stride + k;
        Vec<T> sum = left[0] * right[0];
        POPSPARSE_UNROLL
        for (int n = 1; n < step; ++n)
          sum += left[n] * right[n];
        T *target = sums.data + r * sums.stride + c;
        store(target, load(target) + sum);
      }
    }
  }
}

/// The same for one row of a, which stays in registers.
template <class T, class Element>
void addByRows(const T *a, const Element *b, Index stride, Index depth, Index columns, T *sums) {
  constexpr int step = kRowsAtOnce<T>;
  for (Index k = 0; k < depth; k += step, b += step * stride) {
    Vec<T> left[step];
    POPSPARSE_UNROLL
    for (int n = 0; n < step; ++n)
      left[n] = splat(a[k + n]);
    for (Index c = 0; c < columns; c += kLanes<T>) {
      Vec<T> sum = left[0] * load(b + c);
      POPSPARSE_UNROLL
      for (int n = 1; n < step; ++n)
        sum += left[n] * load(b + n * stride + c);
      store(sums + c, load(sums + c) + sum);
    }
  }
}

/// The same for columns of b that are `stride` apart.
template <class T, class Element>
void addByColumns(PackedRows<T> a, const Element *b, Index stride, Index depth, Index columns,
                  PackedRows<T> sums) {
  for (Index c = 0; c < columns; c += kLanes<T>) {
    for (Index r = 0; r < a.count; ++r) {
      Vec<T> dots[kLanes<T>] = {};
      for (Index k = 0; k < depth; k += kLanes<T>) {
        const Vec<T> left = load(a.data + r * a.stride + k);
        POPSPARSE_UNROLL
        for (int n = 0; n < kLanes<T>; ++n)
          dots[n] += left * load(b + (c + n) * stride + k);
      }
      T *target = sums.data + r * sums.stride + c;
      store(target, load(target) + sumEach<T>(dots));
    }
  }
}

template <class T>
void addInPlace(PackedRows<T> a, const Matrix &b, Index depth, Index columns, PackedRows<T> sums) {
  withElements<T>(b, [&](const auto *first) {
    if (b.colStride == 1 && a.count == 1)
      addByRows(a.data, first, b.rowStride, depth, columns, sums.data);
    else if (b.colStride == 1)
      addByRows(a, first, b.rowStride, depth, columns, sums);
    else
      addByColumns(a, first, b.colStride, depth, columns, sums);
  });
}

/// Copies b into panels that are a register tile wide and `stride` apart.
template <class T> void packPiece(const Matrix &b, Index rows, Index cols, T *to, Index stride) {
  constexpr Index width = DenseTile::kWidth<T>;
  const Index whole = b.colStride == 1 ? cols / width : 0;
  withElements<T>(b, [&](const auto *first) {
    for (Index r = 0; r < rows; r += 4)
      for (Index panel = 0; panel < whole; ++panel)
        for (Index n = r; n < lesser(r + 4, rows); ++n)
          copyRun<T>(first + n * b.rowStride + panel * width, to + panel * stride + n * width,
                     width);
  });
  for (Index panel = whole; panel * width < cols; ++panel)
    pack(b.at(0, panel * width), rows, piece(panel, width, cols).size(), to + panel * stride, width,
         width);
}

/// sums += a @ b, for any sizes and strides. It may overrun each row of sums by a register tile.
template <class T>
void addByPanels(PackedRows<T> a, const Matrix &b, Index depth, Index columns, PackedRows<T> sums) {
  constexpr Index width = DenseTile::kWidth<T>;
  // Long columns are read a panel at a time.
  const Index depthStep = b.colStride == 1 ? kPieceRows : depth;
  const Index columnStep = b.colStride == 1 ? kPieceColumns : width;
  if (depth == 0 || columns == 0)
    return;
  const Index panelStride = paddedStride<T>(depthStep * width);
  const Buffer<T> panels(columnStep / width * panelStride);
  for (Index c = 0; c < columns; c += columnStep) {
    for (Index k = 0; k < depth; k += depthStep) {
      const Index down = lesser(depthStep, depth - k), across = lesser(columnStep, columns - c);
      const Index count = ceilDiv(across, width);
      packPiece<T>(b.at(k, c), down, across, panels, panelStride);
      for (Index panel = 0; panel < count; ++panel)
        for (Index n = 0; n < down; n += kLongestSum)
          multiplyRows<DenseTile>(a.count, Scalars<T>{a.data + k + n, a.stride, 1},
                                  StridedRows<T>{panels + panel * panelStride + n * width, width},
                                  lesser(kLongestSum, down - n), sums.data + c + panel * width,
                                  sums.stride, true);
    }
  }
}

/// Adds row r of a @ b to `target(r)`, which it may overrun up to a multiple of the lanes.
template <class T, class Targets>
void addProduct(PackedRows<T> a, const Matrix &b, Index depth, Index columns,
                const Targets &target) {
  constexpr Index lanes = kLanes<T>, depthStep = 1024;
  const bool inPlace = a.count <= kMostRowsInPlace && (b.rowStride == 1 || b.colStride == 1);
  const Index columnStep = inPlace ? 4096 : kPieceColumns;
  const Index stride = paddedStride<T>(lesser(columnStep, columns) + DenseTile::kWidth<T>);
  const Buffer<T> buffer(a.count * stride);
  const PackedRows<T> sums = {buffer, a.count, stride};
  for (Index c = 0; c < columns; c += columnStep) {
    for (Index k = 0; k < depth; k += depthStep) {
      const Index down = lesser(depthStep, depth - k), across = lesser(columnStep, columns - c);
      const Index wholeDown = inPlace ? down / lanes * lanes : 0;
      const Index wholeAcross = across / lanes * lanes;
      zero<T>(buffer, a.count * stride);
      if (wholeDown > 0)
        addInPlace(a.from(k), b.at(k, c), wholeDown, wholeAcross, sums);
      addByPanels(a.from(k), b.at(k, c + wholeAcross), wholeDown, across - wholeAcross,
                  sums.from(wholeAcross));
      addByPanels(a.from(k + wholeDown), b.at(k + wholeDown, c), down - wholeDown, across, sums);
      for (Index r = 0; r < a.count; ++r) {
        T *row = target(r) + c;
        for (Index n = 0; n < across; n += lanes)
          store(row + n, load(row + n) + load(buffer + r * stride + n));
      }
    }
  }
}

} // namespace
} // namespace popsparse_py::cpu
