// SDDMM: a @ b at the stored blocks only.
#pragma once

#include "../common/packing.hpp"
#include "sddmm_grouped.hpp"

namespace popsparse_py::cpu {
namespace {

/// For blocks at least a vector wide: each block column of b is packed as panels, and each block
/// is a small dense product.
template <class W, class Shape> class PanelsOfB {
public:
  static constexpr Index kWidth = Shape::template kWidth<W>;

  static Index packedPerBlock(Index width, Index depth) {
    return roundUp(width, kWidth) * wordsFor<W>(depth);
  }

  PanelsOfB(const SparseRows &sparse, const Matrix &b, Index depth, Range columns, int threads)
      : sparse_(sparse), depth_(wordsFor<W>(depth)), firstColumn_(columns.begin),
        perBlock_(ceilDiv(sparse.width, kWidth)),
        count_(ceilDiv(columns.size(), sparse.width) * perBlock_),
        panels_(count_ * kWidth * depth_) {
    packPanels<W>(
        b, depth_, depth_, count_, kWidth, panels_, threads, [&](Index panel, Range words, W *to) {
          const Range rows = elementsOf<W>(words, depth);
          const Index block = columns.begin + panel / perBlock_ * sparse.width;
          const Range inside = piece(panel % perBlock_, kWidth, sparse.width);
          const Index count = clamped(columns.end - block - inside.begin, 0, inside.size());
          packRight(b.at(rows.begin, sparse.source(block) + (count ? inside.begin : 0)),
                    rows.size(), count, to, kWidth, kWidth);
        });
  }

  /// Writes the band's blocks side by side, and may overrun each row by a tile's width.
  void multiply(const W *a, Index aStride, const Band &band, SumOf<W> *out, Index outStride) const {
    for (Index block = band.blocks.begin; block < band.blocks.end; ++block, out += sparse_.width) {
      const Index first = (sparse_.firstColumn(block) - firstColumn_) / sparse_.width * perBlock_;
      for (Index n = 0; n < perBlock_; ++n) {
        const W *panel = panels_ + (first + n) * depth_ * kWidth;
        for (Index k = 0; k == 0 || k < depth_; k += kLongestSum)
          multiplyRows<Shape>(band.rows, Scalars<W>{a + k, aStride, 1},
                              StridedRows<W>{panel + k * kWidth, kWidth},
                              lesser(kLongestSum, depth_ - k), out + n * kWidth, outStride, k > 0);
      }
    }
  }

private:
  const SparseRows &sparse_;
  const Index depth_, firstColumn_, perBlock_, count_;
  const Buffer<W> panels_;
};

/// For narrower blocks: the columns of b are packed as rows, and each element is a dot product.
template <class W> class ColumnsOfB {
public:
  static Index packedPerBlock(Index width, Index depth) {
    return width * roundUp(wordsFor<W>(depth), kLanes<W>);
  }

  ColumnsOfB(const SparseRows &sparse, const Matrix &b, Index depth, Range columns, int threads)
      : sparse_(sparse), depth_(packedPerBlock(1, depth)), columns_(columns),
        rows_(columns.size() * depth_) {
    constexpr Index step = 64;
    parallelFor(ceilDiv(columns.size(), step), threads, [&](Index n) {
      const Range part = piece(n, step, columns.size());
      sparse.forEachRun({columns.begin + part.begin, columns.begin + part.end},
                        [&](Range run, Index source) {
                          packLeft(b.transposed().at(source, 0), run.size(), depth,
                                   rows_ + (run.begin - columns.begin) * depth_, depth_, depth_);
                        });
    });
  }

  /// Writes the band's blocks side by side, and may overrun each row by a vector.
  void multiply(const W *a, Index aStride, const Band &band, SumOf<W> *out, Index outStride) const {
    const Index length = band.blocks.size() * sparse_.width;
    const Buffer<std::uint32_t> columns(length + kLanes<W>);
    sparse_.listColumns(band.blocks, sparse_.width, columns);
    // Only the last block can reach past the matrix.
    for (Index n = length - sparse_.width; n < length + kLanes<W>; ++n)
      columns[n] =
          n < length && columns[n] < columns_.end ? columns[n] : std::uint32_t(columns_.begin);
    for (Index n = 0; n < length; n += kLanes<W>) {
      const auto row = [&](int lane) {
        return rows_ + (columns[n + lane] - columns_.begin) * depth_;
      };
      for (Index r = 0; r < band.rows; ++r)
        store(out + r * outStride + n, dotEach(a + r * aStride, row, depth_));
    }
  }

private:
  const SparseRows &sparse_;
  const Index depth_;
  const Range columns_;
  const Buffer<W> rows_;
};

template <class W, class PackedB>
void sampleBands(const SparseRows &sparse, const Matrix &a, Index depth, const PackedB &b,
                 Range columns, Range bands, const Tensor &out, Index batch) {
  using T = SumOf<W>;
  const Index words = wordsFor<W>(depth);
  // Several thin bands are packed together, as a transposing copy needs a vector's worth of rows.
  const Index bandRows = lesser(sparse.height, SparseRows::kBandRows);
  const Index bandsAtOnce = greater(1, 32 / sparse.height), aStride = paddedStride<W>(words);
  const Index blocksAtOnce = greater(1, 4096 / bandRows / sparse.width);
  const Index stride = paddedStride<T>(blocksAtOnce * sparse.width + DenseTile::kWidth<T>);
  const Buffer<W> rows(bandsAtOnce * bandRows * aStride);
  const Buffer<T> results(bandRows * stride);
  Range packed = {0, 0};
  for (Index n = bands.begin; n < bands.end; ++n) {
    Band band = sparse.band(n, true);
    const Index end = sparse.blocksLeftOf(band.blocks, columns.end).end;
    Index block =
        columns.begin ? sparse.blocksLeftOf(band.blocks, columns.begin).end : band.blocks.begin;
    const Index inside = clamped(sparse.rows - band.row, 0, band.rows);
    if (block < end && inside > 0 && band.row + inside > packed.end) {
      Index last = lesser(n + bandsAtOnce, bands.end) - 1;
      while (sparse.band(last).blocks.size() == 0)
        --last;
      packed = sparse.rowsOf({n, last + 1});
      packLeft(a.at(band.row, 0), packed.size(), depth, &rows[0], aStride,
               roundUp(words, kLanes<W>));
    }
    for (; block < end; block += blocksAtOnce) {
      band.blocks = {block, lesser(block + blocksAtOnce, end)};
      if (inside > 0)
        b.multiply(rows + (band.row - packed.begin) * aStride, aStride,
                   {band.row, inside, band.rowInBlock, band.blocks}, results, stride);
      zero(results + inside * stride, (band.rows - inside) * stride);
      sparse.scatter<T>(results, stride, band, out, batch);
    }
  }
}

template <class W, class PackedB>
void sampleMatrix(const SparseRows &sparse, const Sddmm &problem, Index batch, Index group,
                  int threads) {
  const Matrix a = matrixOf(problem.a, batch, group), b = matrixOf(problem.b, batch, group);
  const Index depth = problem.a.size[3], parts = threads == 1 ? 1 : 8 * threads;
  const Index blockBytes = greater(1, PackedB::packedPerBlock(sparse.width, depth) * sizeof(W));
  const Index step = greater(1, 2 * kPackedDenseBytes / blockBytes) * sparse.width;
  for (Index round = 0; round * step < sparse.cols && sparse.blockCount() > 0; ++round) {
    const Range columns = piece(round, step, sparse.cols);
    const PackedB packed(sparse, b, depth, columns, threads);
    parallelFor(parts, threads, [&](Index part) {
      sampleBands<W>(sparse, a, depth, packed, columns, sparse.share(part, parts), problem.out,
                     batch);
    });
  }
}

template <class W> void sddmm(const Layout &layout, const Sddmm &problem, int threads) {
  using T = SumOf<W>;
  const Index *size = problem.out.size, width = layout.blockWidth;
  threads = threadsFor((problem.a.size[3] + 8.0) * size[0] * size[1] * size[2] * size[3], threads);
  const Index depth = problem.a.size[3];
  forEachMatrix(layout, size[0], threads, [&](Index batch, Index group, int team) {
    const Matrix a = matrixOf(problem.a, batch, group), b = matrixOf(problem.b, batch, group);
    const SparseRows whole(layout, group);
    // The caller lists the columns where the transposed product is the likelier to suit.
    if (layout.colOffsets) {
      const SparseRows transposed(layout, group, true);
      if (suitsRectangles(transposed, depth))
        return sampleByRectangles<T>(transposed, b.transposed(), a.transposed(), depth, problem.out,
                                     batch, team);
    }
    if (suitsRectangles(whole, depth))
      return sampleByRectangles<T>(whole, a, b, depth, problem.out, batch, team);
    withoutEmptyColumns(whole, depth, [&](const SparseRows &sparse) {
      const auto fills = [&](Index tile) { return 4 * width >= 3 * roundUp(width, tile); };
      if (layout.blockHeight >= 4 && fills(DenseTile::kWidth<T>))
        sampleMatrix<W, PanelsOfB<W, DenseTile>>(sparse, problem, batch, group, team);
      else if (layout.blockHeight >= 4 && fills(kLanes<T>))
        sampleMatrix<W, PanelsOfB<W, NarrowTile>>(sparse, problem, batch, group, team);
      else
        sampleMatrix<W, ColumnsOfB<W>>(sparse, problem, batch, group, team);
    });
  });
}

} // namespace
} // namespace popsparse_py::cpu
