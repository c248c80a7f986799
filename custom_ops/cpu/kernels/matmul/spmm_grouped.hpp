// SpMM, a rectangle at a time.
#pragma once

#include "dense_product.hpp"
#include "rectangles.hpp"

namespace popsparse_py::cpu {
namespace {

/// out[bands] = S[bands] @ dense
template <class T>
void multiplyRectangles(const SparseRows &sparse, const Tensor &values, Index batch, Range bands,
                        const Matrix &dense, Index columns, const Matrix &out) {
  const Index firstRow = sparse.rowsOf(bands).begin, rows = sparse.rowsOf(bands).size();
  const Index stride = paddedStride<T>(columns);
  const Buffer<T> sums(rows * stride);
  zero<T>(sums, rows * stride);
  const Rectangles rectangles(sparse, bands);
  for (Index n = 0; n < rectangles.count(); ++n) {
    const Rectangles::Rectangle &rectangle = rectangles[n];
    const Index depth = rectangle.columns.size();
    const Index weightStride = paddedStride<T>(roundUp(depth, sparse.width));
    const Buffer<T> weights(rectangle.rows * weightStride);
    const Buffer<T *> targets(rectangle.rows);
    rectangles.forEachBand(rectangle, [&](const Band &band, Index row) {
      sparse.gather<T>(values, batch, band, 0, weights + row * weightStride, weightStride);
      for (Index r = 0; r < band.rows; ++r)
        targets[row + r] = sums + (band.row - firstRow + r) * stride;
    });
    addProduct<T>({weights, rectangle.rows, weightStride}, dense.at(rectangle.columns.begin, 0),
                  depth, columns, [&](Index r) { return targets[r]; });
  }
  // A transposed result is written a few of its own rows at a time.
  const Index step = out.colStride == 1 ? columns : 16;
  for (Index first = 0; first < columns; first += step)
    unpack<T>(sums + first, stride, rows, lesser(step, columns - first), out.at(firstRow, first));
}

/// The threads divide the columns first: dividing the rows has each read the dense operand again.
template <class T>
void multiplyByRectangles(const SparseRows &sparse, const Tensor &values, Index batch,
                          const Matrix &dense, Index columns, const Matrix &out, int threads) {
  constexpr Index mostRows = 4096, mostColumns = 1024; // of the sums that a task holds
  const Index step = roundUp(ceilDiv(columns, roundUp(ceilDiv(columns, mostColumns), threads)), 64);
  const Index columnParts = ceilDiv(columns, step), rowParts = ceilDiv(threads, columnParts);
  const Index bandsAtOnce = mostRows / lesser(sparse.height, SparseRows::kBandRows);
  parallelFor(rowParts * columnParts, threads, [&](Index task) {
    const Range bands = sparse.share(task / columnParts, rowParts);
    const Range across = piece(task % columnParts, step, columns);
    for (Index band = bands.begin; band < bands.end; band += bandsAtOnce)
      multiplyRectangles<T>(sparse, values, batch, {band, lesser(band + bandsAtOnce, bands.end)},
                            dense.at(0, across.begin), across.size(), out.at(0, across.begin));
  });
}

} // namespace
} // namespace popsparse_py::cpu
