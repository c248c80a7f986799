// SpMM with only a few dense columns, as in decoding: vectors run along the sum.
#pragma once

#include "../common/sparse_rows.hpp"
#include "../simd/register_tile.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class ThinProduct {
public:
  ThinProduct(const SparseRows &sparse, const Tensor &values, Index batch, const Matrix &dense,
              Index columns, const Matrix &out)
      : sparse_(sparse), values_(values), batch_(batch), columns_(columns), out_(out),
        denseStride_(paddedStride<T>(sparse.paddedCols())), dense_(columns * denseStride_) {
    sparse.forEachRun({0, sparse.cols}, [&](Range run, Index source) {
      pack<T>(dense.at(source, 0).transposed(), columns, run.size(), dense_ + run.begin,
              denseStride_, roundUp(run.size(), sparse.width));
    });
  }

  void run(Range bands) const {
    const Index blocksAtOnce = greater(1, kSegment / sparse_.width / lesser(sparse_.height, 8));
    const Index stride = paddedStride<T>(blocksAtOnce * sparse_.width + kLanes<T>);
    const Buffer<T> weights(lesser(sparse_.height, SparseRows::kBandRows) * stride), inputs(stride);
    const Buffer<T> sums(columns_ * SparseRows::kBandRows);
    for (Index n = bands.begin; n < bands.end; ++n) {
      Band band = sparse_.band(n);
      const Range all = band.blocks;
      for (Index column = 0; column < columns_; ++column)
        for (Index r = 0; r < band.rows; r += kLanes<T>)
          store(sums + column * SparseRows::kBandRows + r, Vec<T>{});
      for (Index first = all.begin; first < all.end; first += blocksAtOnce) {
        band.blocks = {first, lesser(first + blocksAtOnce, all.end)};
        addGathered(band, weights, stride, inputs, sums);
      }
      unpack<T>(sums, SparseRows::kBandRows, columns_, band.rows,
                out_.at(band.row, 0).transposed());
    }
  }

private:
  static constexpr Index kSegment = 1024;

  void addGathered(const Band &band, T *weights, Index stride, T *inputs, T *sums) const {
    const Index width = sparse_.width, length = band.blocks.size() * width;
    const Index padded = roundUp(length, kLanes<T>);
    sparse_.gather<T>(values_, batch_, band, 0, weights, stride);
    for (Index r = 0; r < band.rows; ++r)
      store(weights + r * stride + length, Vec<T>{});
    for (Index column = 0; column < columns_; ++column, sums += SparseRows::kBandRows) {
      const T *dense = dense_ + column * denseStride_;
      for (Index n = 0; n < band.blocks.size(); ++n)
        copyRun<T>(dense + sparse_.firstColumn(band.blocks.begin + n), inputs + n * width, width);
      store(inputs + length, Vec<T>{});
      Index r = 0;
      for (; r + kLanes<T> <= band.rows; r += kLanes<T>)
        store(sums + r, load(sums + r) +
                            dotEach(inputs, StridedRows<T>{weights + r * stride, stride}, padded));
      for (; r < band.rows; ++r) {
        Vec<T> sum = {};
        for (Index k = 0; k < padded; k += kLanes<T>)
          sum += load(weights + r * stride + k) * load(inputs + k);
        sums[r] += sumLanes<T>(sum);
      }
    }
  }

  const SparseRows &sparse_;
  const Tensor &values_;
  const Index batch_, columns_;
  const Matrix out_;
  const Index denseStride_;
  const Buffer<T> dense_; // transposed
};

} // namespace
} // namespace popsparse_py::cpu
