// A linear layer with int8 weights, which quantizes each row of its input.
#pragma once

#include "dense.hpp"
#include "gemv.hpp"
#include "strips.hpp"

namespace popsparse_py::cpu {
namespace {

/// The `Operands` of matmul/spmm_packed.hpp. Its columns are the rows of the input.
class Int8Operands {
public:
  using Word = IntWord;

  Int8Operands(const SparseRows &sparse, const QuantizedLinear &problem,
               const OutputScaling &scaling)
      : sparse_(sparse), problem_(problem), scaling_(scaling),
        inputScales_(problem.input.size[2] + kLanes<float>) {
    zero<float>(inputScales_ + problem.input.size[2], kLanes<float>);
  }

  void gather(const Band &band, IntWord *to, Index stride) const {
    gatherWeights(sparse_, problem_.weight, band, to, stride);
  }

  void pack(Range rows, Index width, IntWord *panels, int threads) const {
    const Index depth = panelWords<IntWord>(sparse_);
    // Threads take whole cache lines of a panel.
    const Index step = width % kCacheLine<IntWord> == 0 ? kCacheLine<IntWord> : width;
    parallelFor(ceilDiv(rows.size(), step), threads, [&](Index task) {
      const Range own = piece(task, step, rows.size());
      RowQuantizer(sparse_, problem_.input, problem_.rotation)
          .runTransposed({rows.begin + own.begin, rows.begin + own.end},
                         panels + own.begin / width * width * depth + own.begin % width, width,
                         inputScales_ + rows.begin + own.begin);
    });
  }

  class Results;

private:
  using Sum = SumOf<IntWord>;

  const SparseRows &sparse_;
  const QuantizedLinear &problem_;
  const OutputScaling &scaling_;
  const Buffer<float> inputScales_;
};

class Int8Operands::Results {
public:
  template <class Bands>
  Results(const Int8Operands &operands, const Bands &bands)
      : operands_(operands), first_(bands.firstRow), outputs_(bands.rows), offsets_(outputs_) {
    zero<Sum>(offsets_, outputs_);
    if constexpr (kInputOffset != 0)
      bands.forEachRun([&](Index row, const IntWord *weights, Index count) {
        Words sum = {};
        for (; count > kLanes<Sum>; count -= kLanes<Sum>, weights += kLanes<Sum>)
          sum = addOffsets(sum, load(weights));
        sum = addOffsets(sum, keepLanes<Sum>((1 << count) - 1, load(weights), 0));
        offsets_[row] += sumLanes<Sum>(sum);
      });
  }

  void write(const Sum *sums, Index stride, Range rows) const {
    constexpr Index step = 2 * kCacheLine<float>;
    const OutputScaling &scaling = operands_.scaling_;
    const float *const inputScales = operands_.inputScales_ + rows.begin;
    const Buffer<float> floats(step * stride);
    const Matrix out = matrixOf(operands_.problem_.out, 0, 0).at(rows.begin, first_).transposed();
    for (Index first = 0; first < outputs_; first += step) {
      const Index count = lesser(step, outputs_ - first);
      for (Index r = first; r < first + count; ++r) {
        const Sum offset = offsets_[r];
        const float scale = scaling.scales[first_ + r], bias = scaling.biases[first_ + r];
        float *const to = floats + (r - first) * stride;
        for (Index n = 0; n < rows.size(); n += kLanes<float>) {
          const auto sum = IntVec<float>(load(sums + r * stride + n) - offset);
          store(to + n, rescale(__builtin_convertvector(sum, Vec<float>), scale,
                                load(inputScales + n), bias));
        }
      }
      unpack<float>(floats, stride, count, rows.size(), out.at(first, 0));
    }
  }

private:
  const Int8Operands &operands_;
  const Index first_, outputs_;
  const Buffer<Sum> offsets_;
};

inline void quantizedLinear(const QuantizedLinear &problem, int threads) {
  const SparseRows sparse(*problem.layout, 0);
  const Index rows = problem.input.size[2];
  if (Int8Strips::repaysPacking(*problem.layout, rows)) {
    const PreparedLinear unprepared = {problem.layout,   nullptr, problem.scale, problem.bias,
                                       problem.rotation, nullptr, problem.input, problem.out};
    return StripProduct<Int8Strips>(unprepared, problem.weight).run(threads);
  }
  const double weights = double(sparse.blockCount()) * sparse.height * sparse.width;
  threads =
      threadsFor(weights * (rows + 1) / 4 + 8.0 * (sparse.rows + sparse.cols) * rows, threads);
  if (suitsDense(problem, rows))
    return denseLinear(problem, threads);
  const OutputScaling scaling(problem, sparse.rows);
  if (ThinInt8Product::suits(sparse, rows)) {
    const ThinInt8Product product(sparse, problem, scaling);
    const Index parts = threads == 1 ? 1 : 2 * threads;
    return parallelFor(parts, threads, [&](Index part) { product.run(sparse.share(part, parts)); });
  }
  const Int8Operands operands(sparse, problem, scaling);
  if (sparse.height == 1 && rows > IntTile::kWidth<IntWord>)
    multiplyByPanels<RowTile>(sparse, operands, rows, threads);
  else
    multiplyByPanels<IntTile>(sparse, operands, rows, threads);
}

} // namespace
} // namespace popsparse_py::cpu
