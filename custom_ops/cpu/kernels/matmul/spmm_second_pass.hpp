// SpMM multiplies whole blocks, with zeros in the masked slots, which lets a NaN or an infinity of
// the dense operand through. The bands that it reaches are recomputed, element by element.
#pragma once

#include "../common/sparse_rows.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T>
void multiplyKeptElements(const SparseRows &sparse, const Band &band, const Tensor &values,
                          Index batch, const Matrix &dense, Index columns, const Matrix &out) {
  const Index width = sparse.width, padded = roundUp(columns, kLanes<T>);
  const Index stride = roundUp(width + kLanes<T>, kLanes<T>);
  const Buffer<T> sums(band.rows * padded), weights(band.rows * stride), row(padded);
  zero<T>(sums, band.rows * padded);
  for (Index block = band.blocks.begin; block < band.blocks.end; ++block) {
    sparse.gather<T>(values, batch, {band.row, band.rows, band.rowInBlock, {block, block + 1}}, 0,
                     weights, stride);
    const Index first = sparse.firstColumn(block);
    for (Index c = 0; c < lesser(width, sparse.cols - first); ++c) {
      pack<T>(dense.at(first + c, 0), 1, columns, row, padded, padded);
      for (Index r = 0; r < band.rows; ++r) {
        T *const sum = sums + r * padded;
        if (sparse.keeps(block, band.rowInBlock + r, c))
          for (Index n = 0; n < padded; n += kLanes<T>)
            store(sum + n, load(sum + n) + weights[r * stride + c] * load(row + n));
      }
    }
  }
  unpack<T>(sums, padded, band.rows, columns, out.at(band.row, 0));
}

/// A dense element that is not finite reaches every row of a band, so the first tells.
template <class T>
void repairNonFiniteBands(const SparseRows &sparse, const Tensor &values, Index batch,
                          const Matrix &dense, Index columns, const Matrix &out, int threads) {
  threads = threadsFor(double(sparse.bandCount()) * columns, threads);
  parallelFor(threads, threads, [&](Index part) {
    const Range bands = sparse.share(part, threads);
    for (Index n = bands.begin; n < bands.end; ++n) {
      const Band band = sparse.band(n);
      const auto isPartial = [&] {
        Index block = band.blocks.begin;
        while (block < band.blocks.end && !sparse.tile(block))
          ++block;
        return block < band.blocks.end;
      };
      const auto isReached = [&] {
        return band.rows > 0 && !allFinite<T>(out.at(band.row, 0), 1, columns);
      };
      // The cheaper test comes first.
      if (band.blocks.size() < columns ? isPartial() && isReached() : isReached() && isPartial())
        multiplyKeptElements<T>(sparse, band, values, batch, dense, columns, out);
    }
  });
}

} // namespace
} // namespace popsparse_py::cpu
