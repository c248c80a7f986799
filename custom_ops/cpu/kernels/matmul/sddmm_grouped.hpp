// SDDMM, a rectangle at a time.
#pragma once

#include "../common/packing.hpp"
#include "dense_product.hpp"
#include "rectangles.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T>
void sampleRectangles(const SparseRows &sparse, const Rectangles &rectangles, const Matrix &a,
                      const Matrix &b, Index depth, const Tensor &out, Index batch, int threads) {
  forEachProblem(rectangles.count(), threads, [&](Index n, int team) {
    const Rectangles::Rectangle &rectangle = rectangles[n];
    const Index columns = rectangle.columns.size(), aStride = paddedStride<T>(depth);
    const Index stride = paddedStride<T>(roundUp(columns, sparse.width));
    const Buffer<T> rows(rectangle.rows * aStride), results(rectangle.rows * stride);
    rectangles.forEachBand(rectangle, [&](const Band &band, Index row) {
      pack<T>(a.at(band.row, 0), band.rows, depth, rows + row * aStride, aStride);
    });
    zero<T>(results, rectangle.rows * stride);
    const Index step = roundUp(ceilDiv(columns, team), 64);
    parallelFor(ceilDiv(columns, step), team, [&](Index part) {
      const Range across = piece(part, step, columns);
      addProduct<T>({rows, rectangle.rows, aStride},
                    b.at(0, rectangle.columns.begin + across.begin), depth, across.size(),
                    [&](Index r) { return results + r * stride + across.begin; });
    });
    rectangles.forEachBand(rectangle, [&](const Band &band, Index row) {
      sparse.scatter<T>(results + row * stride, stride, band, out, batch);
      sparse.clearOverhang<T>(band, out, batch);
    });
  });
}

template <class T>
void sampleByRectangles(const SparseRows &sparse, const Matrix &a, const Matrix &b, Index depth,
                        const Tensor &out, Index batch, int threads) {
  // Thin bands are slow to pick from an `a` that lies by columns, so it is transposed beforehand,
  // unless few of its rows are needed.
  const bool scattered = a.colStride != 1 && sparse.height < kLanes<T>;
  const Index stride = paddedStride<T>(depth);
  const Index step = scattered ? greater(1, kPackedDenseBytes / sizeof(T) / stride / sparse.height)
                               : sparse.bandCount();
  for (Index first = 0; first < sparse.bandCount(); first += step) {
    const Range bands = {first, lesser(first + step, sparse.bandCount())};
    const Range rows = sparse.rowsOf(bands);
    const Rectangles rectangles(sparse, bands);
    if (!scattered || 4 * rectangles.totalRows() < rows.size()) {
      sampleRectangles<T>(sparse, rectangles, a, b, depth, out, batch, threads);
      continue;
    }
    const Buffer<T> copy(rows.size() * stride);
    parallelFor(ceilDiv(rows.size(), 64), threads, [&](Index n) {
      const Range part = piece(n, 64, rows.size());
      pack<T>(a.at(rows.begin + part.begin, 0), part.size(), depth, copy + part.begin * stride,
              stride);
    });
    const Matrix byRows = {copy, kDType<T>, -rows.begin * stride, stride, 1};
    sampleRectangles<T>(sparse, rectangles, byRows, b, depth, out, batch, threads);
  }
}

} // namespace
} // namespace popsparse_py::cpu
