// SpMM on the float types: which method takes a product, and its operands for panels.
#pragma once

#include "spmm_gemv.hpp"
#include "spmm_grouped.hpp"
#include "spmm_packed.hpp"
#include "spmm_second_pass.hpp"

namespace popsparse_py::cpu {
namespace {

/// The most columns that go by dot products, which pay best when a block's rows fill a vector.
template <class T> Index thinColumns(Index blockHeight) {
  return blockHeight >= 16 ? greater(4, 3 * kLanes<T> / 4) : 4;
}

/// The `Operands` of matmul/spmm_packed.hpp. A block is a whole number of words wide.
template <class W> struct FloatOperands {
  using Word = W;
  using T = SumOf<W>;

  const SparseRows &sparse;
  const Tensor &values;
  Index batch;
  Matrix dense, out;

  void gather(const Band &band, W *to, Index stride) const {
    if constexpr (kIsPlain<W>) {
      sparse.gather<T>(values, batch, band, 0, to, stride);
    } else { // by way of floats, in which the mask is applied
      const Index length = band.blocks.size() * sparse.width, wideStride = paddedStride<T>(length);
      const Buffer<T> wide(roundUp(band.rows * wideStride + 2 * kLanes<T>, 4096));
      sparse.gather<T>(values, batch, band, 0, wide, wideStride);
      for (Index r = 0; r < band.rows; ++r)
        narrowRun(wide + r * wideStride, length, to + r * stride);
    }
  }

  void pack(Range columns, Index width, W *panels, int threads) const {
    const auto packWords = [&](Index panel, Range words, W *to) {
      const Range across = piece(panel, width, columns.size());
      const Range rows = elementsOf<W>(words, sparse.cols);
      sparse.forEachRun(rows, [&](Range run, Index source) {
        packRight(dense.at(source, columns.begin + across.begin), run.size(), across.size(),
                  to + wordsFor<W>(run.begin - rows.begin) * width, width, width);
      });
    };
    packPanels<W>(dense, wordsFor<W>(sparse.cols), panelWords<W>(sparse),
                  ceilDiv(columns.size(), width), width, panels, threads, packWords);
  }

  struct Results {
    template <class Bands>
    Results(const FloatOperands &operands, const Bands &bands)
        : out(operands.out.at(bands.firstRow, 0)), rows(bands.rows) {}

    void write(const T *sums, Index stride, Range columns) const {
      unpack<T>(sums, stride, rows, columns.size(), out.at(0, columns.begin));
    }

    Matrix out;
    Index rows;
  };
};

template <class W> void spmm(const Layout &layout, const Spmm &problem, int threads) {
  using T = SumOf<W>;
  const Tensor &values = problem.values;
  const Index *size = problem.out.size, columns = size[3];
  const double weights = double(values.size[1]) * values.size[2] * values.size[3];
  const Index inner = problem.dense.size[2], blockWidth = values.size[problem.byColumns ? 2 : 3];
  const Index denseRows = lesser(size[1] * inner, values.size[1] * blockWidth);
  const double moved = double(size[1] * size[2] + denseRows) * columns;
  threads = threadsFor(size[0] * (weights * (columns + 4) + 8 * moved), threads);
  forEachMatrix(layout, size[0], threads, [&](Index batch, Index group, int team) {
    const SparseRows whole(layout, group, problem.byColumns);
    const Matrix dense = matrixOf(problem.dense, batch, group),
                 out = matrixOf(problem.out, batch, group);
    const auto multiply = [&](const SparseRows &sparse) {
      const FloatOperands<W> operands = {sparse, values, batch, dense, out};
      if (columns <= thinColumns<T>(sparse.height)) {
        const ThinProduct<T> product(sparse, values, batch, dense, columns, out);
        const Index parts = team == 1 ? 1 : 4 * team;
        parallelFor(parts, team, [&](Index part) { product.run(sparse.share(part, parts)); });
      } else if (sparse.height == 1 && columns > BlockTile::kWidth<T>) {
        multiplyByPanels<RowTile>(sparse, operands, columns, team);
      } else {
        multiplyByPanels<BlockTile>(sparse, operands, columns, team);
      }
    };
    if (suitsRectangles(whole, columns))
      multiplyByRectangles<T>(whole, values, batch, dense, columns, out, team);
    else
      withoutEmptyColumns(whole, columns, multiply);
    if (layout.numTiles > 0)
      repairNonFiniteBands<T>(whole, values, batch, dense, columns, out, team);
  });
}

} // namespace
} // namespace popsparse_py::cpu
