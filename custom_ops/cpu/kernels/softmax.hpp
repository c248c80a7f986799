// Softmax over the kept elements of each row, and its gradient.
#pragma once

#include "common/sparse_rows.hpp"
#include "simd/register_tile.hpp"

namespace popsparse_py::cpu {
namespace {

/// The sum of `term(n)` over the vectors of a row, in pieces short enough to stay accurate.
template <class T, class Term> POPSPARSE_INLINE T sumRow(Index length, const Term &term) {
  constexpr Index step = 32 * kLanes<T>;
  double total = 0;
  for (Index start = 0; start < length; start += step) {
    Vec<T> sum = {};
    for (Index n = start, end = lesser(length, start + step); n < end; n += kLanes<T>)
      sum += term(n);
    total += sumLanes<T>(sum);
  }
  return T(total);
}

/// The largest of `floor` and a row of whole vectors.
template <class T> T rowMaximum(const T *row, Index length, T floor) {
  Vec<T> peak = splat(floor);
  for (Index n = 0; n < length; n += kLanes<T>)
    peak = larger(load(row + n), peak);
  return largestLane<T>(peak);
}

/// Replaces each score by e^(score - peak), and returns their sum.
template <class T> T exponentiateRow(T *row, Index length, T peak) {
  return sumRow<T>(length, [&](Index n) {
    const Vec<T> weight = exponential<T>(load(row + n) - peak);
    store(row + n, weight);
    return weight;
  });
}

template <class T> T reciprocalOrZero(T sum) { return sum == 0 ? 0 : 1 / sum; }

template <class T> void softmaxRow(T *row, Index length) {
  // Starting from the lowest finite value avoids inf - inf in an empty row.
  const T scale =
      reciprocalOrZero(exponentiateRow(row, length, rowMaximum(row, length, kLowest<T>)));
  for (Index n = 0; n < length; n += kLanes<T>)
    store(row + n, load(row + n) * scale);
}

template <class T> void softmaxGradientRow(T *row, const T *grad, Index length) {
  const T mean = sumRow<T>(length, [&](Index n) { return load(row + n) * load(grad + n); });
  for (Index n = 0; n < length; n += kLanes<T>)
    store(row + n, load(row + n) * (load(grad + n) - mean));
}

template <class T>
void softmaxBands(const SparseRows &sparse, const Softmax &problem, Index batch, Range bands) {
  constexpr Index rowsAtOnce = 8;
  const bool backward = problem.grad.data != nullptr;
  const T fill = backward ? 0 : -kInfinity<T>;
  const Index capacity = paddedStride<T>(sparse.mostBlocks(bands) * sparse.width + kLanes<T>) *
                         lesser(rowsAtOnce, sparse.height);
  const Buffer<T> rows(capacity), grads(backward ? capacity : 0);
  for (Index n = bands.begin; n < bands.end; ++n) {
    const Band whole = sparse.band(n, true);
    const Index length = whole.blocks.size() * sparse.width, padded = roundUp(length, kLanes<T>);
    const Index stride = paddedStride<T>(length + kLanes<T>);
    for (Index done = 0; done < whole.rows && length > 0; done += rowsAtOnce) {
      const Band band = {whole.row + done, lesser(rowsAtOnce, whole.rows - done),
                         whole.rowInBlock + done, whole.blocks};
      sparse.gather<T>(problem.values, batch, band, fill, rows, stride);
      if (backward)
        sparse.gather<T>(problem.grad, batch, band, fill, grads, stride);
      for (Index r = 0; r < band.rows; ++r) {
        store(rows + r * stride + length, splat(fill));
        if (backward) {
          store(grads + r * stride + length, splat(fill));
          softmaxGradientRow(rows + r * stride, grads + r * stride, padded);
        } else {
          softmaxRow(rows + r * stride, padded);
        }
      }
      sparse.scatter<T>(rows, stride, band, problem.out, batch);
    }
  }
}

template <class T> void softmax(const Layout &layout, const Softmax &problem, int threads) {
  const Index *size = problem.out.size, matrices = size[0] * layout.groups;
  threads = threadsFor(16.0 * size[0] * size[1] * size[2] * size[3], threads);
  const Index parts = threads == 1 ? 1 : ceilDiv(8 * threads, matrices);
  parallelFor(matrices * parts, threads, [&](Index task) {
    const Index matrix = task / parts;
    const SparseRows sparse(layout, matrix % layout.groups);
    softmaxBands<T>(sparse, problem, matrix / layout.groups, sparse.share(task % parts, parts));
  });
}

} // namespace
} // namespace popsparse_py::cpu
