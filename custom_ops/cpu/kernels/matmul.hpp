// Sparse x dense. The dense side is packed into narrow panels. Each task lays the blocks of its
// rows side by side, which turns any block size, dtype, mask or transpose into the same small dense
// products, and runs them against one panel after another.
#pragma once

#include "matmul_rectangles.hpp"
#include "matmul_thin.hpp"
#include "panels.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kTaskWeightBytes = 256 << 10; // a task's packed weights, which should stay in L2
constexpr Index kTaskRows = 512;
constexpr Index kLookAhead = 48; // panel rows to prefetch ahead
// Blocks lower than a tile do too little with a panel row to hide its way from L3. They take the
// panel in slabs that stay in L2, and stream more weights past each.
constexpr Index kSlabBytes = 128 << 10, kSlabWeightBytes = 1 << 20;

inline bool usesSlabs(const SparseRows &sparse) { return sparse.height < BlockTile::kRows; }

/// The most columns that go by dot products, which pay best when a block's rows fill a vector.
template <class T> Index thinColumns(const SparseRows &sparse) {
  return sparse.height >= 16 ? greater(4, 3 * kLanes<T> / 4) : 4;
}

/// The rows of a panel that some blocks select.
template <class T, Index Width, bool Prefetch> struct SelectedRows {
  const T *panel;
  const std::uint32_t *columns;

  POPSPARSE_INLINE const T *operator()(Index k) const {
    if constexpr (Prefetch) {
      POPSPARSE_UNROLL
      for (Index n = 0; n < Width; n += kCacheLine<T>)
        __builtin_prefetch(panel + columns[k + kLookAhead] * Width + n);
    }
    return panel + columns[k] * Width;
  }
};

/// The weights of some bands, packed in the order of use.
template <class T, class Shape> class PackedBands {
public:
  static constexpr Index kWidth = Shape::template kWidth<T>;

  PackedBands(const SparseRows &sparse, const Tensor &values, Index batch, Range bands)
      : firstRow(sparse.rowsOf(bands).begin), rows(sparse.rowsOf(bands).size()),
        blocks_(sparse.blocksBefore(bands.end) - sparse.blocksBefore(bands.begin)),
        blocksAtOnce_(greater(1, kLongestSum / sparse.width)),
        slabs_(
            clamped(usesSlabs(sparse) ? ceilDiv(sparse.cols * kWidth * sizeof(T), kSlabBytes) : 1,
                    1, blocks_ * sparse.width / bands.size() / 32)),
        segments_(bands.size() * slabs_ + blocks_ / blocksAtOnce_),
        columns_(blocks_ * sparse.width + kLookAhead),
        weights_(blocks_ * sparse.width * lesser(sparse.height, SparseRows::kBandRows)) {
    T *weights = weights_;
    std::uint32_t *columns = columns_;
    const Index slabColumns = ceilDiv(sparse.cols, slabs_);
    for (Index slab = 0; slab < slabs_; ++slab) {
      for (Index n = bands.begin; n < bands.end; ++n) {
        Band band = sparse.band(n);
        const Index end = sparse.blocksLeftOf(band.blocks, (slab + 1) * slabColumns).end;
        Index block =
            slab ? sparse.blocksLeftOf(band.blocks, slab * slabColumns).end : band.blocks.begin;
        for (; block < end && band.rows > 0; block += blocksAtOnce_) {
          band.blocks = {block, lesser(block + blocksAtOnce_, end)};
          const Index depth = band.blocks.size() * sparse.width;
          sparse.gather<T>(values, batch, band, 0, weights, depth);
          sparse.listColumns(band.blocks, columns);
          segments_[segmentCount_++] = {int(band.row - firstRow), int(band.rows), int(depth)};
          weights += band.rows * depth;
          columns += depth;
        }
      }
    }
    zero(columns, kLookAhead);
  }

  const Index firstRow, rows;

  /// sums += these weights @ the first `Vectors` vectors of each row of the panel
  template <int Vectors> void multiply(const T *panel, T *sums, Index stride) const {
    using Tile = std::conditional_t<Vectors == 1 && (Shape::kRows > 1), NarrowTile,
                                    TileShape<Shape::kRows, Vectors>>;
    const T *weights = weights_;
    const std::uint32_t *columns = columns_;
    for (Index n = 0; n < segmentCount_; ++n) {
      const Segment segment = segments_[n];
      for (Index k = 0; k < segment.depth; k += kLongestSum) {
        const Index depth = lesser(kLongestSum, segment.depth - k);
        // The first tile brings the panel's rows into L1 for the others.
        const Index lead = lesser(segment.rows, Tile::kRows);
        T *target = sums + segment.row * stride;
        multiplyRows<Tile>(lead, Scalars<T>{weights + k, segment.depth, 1},
                           SelectedRows<T, kWidth, (Shape::kRows > 1)>{panel, columns + k}, depth,
                           target, stride, true);
        if (segment.rows > lead)
          multiplyRows<Tile>(segment.rows - lead,
                             Scalars<T>{weights + lead * segment.depth + k, segment.depth, 1},
                             SelectedRows<T, kWidth, false>{panel, columns + k}, depth,
                             target + lead * stride, stride, true);
      }
      weights += Index(segment.rows) * segment.depth;
      columns += segment.depth;
    }
  }

private:
  struct Segment {
    int row, rows, depth;
  };

  const Index blocks_, blocksAtOnce_, slabs_;
  const Buffer<Segment> segments_;
  const Buffer<std::uint32_t> columns_;
  const Buffer<T> weights_;
  Index segmentCount_ = 0;
};

/// out[bands] = S[bands] @ the packed panels, which hold `columns` columns.
template <class T, class Shape>
void multiplyBands(const SparseRows &sparse, const Tensor &values, Index batch, Range bands,
                   const T *panels, Index columns, const Matrix &out) {
  constexpr Index width = Shape::template kWidth<T>;
  // Results leave in runs of whole cache lines.
  constexpr Index columnsAtOnce = width % kCacheLine<T> == 0 && width >= 48 ? width : 4 * width;
  constexpr Index stride = paddedStride<T>(columnsAtOnce);
  const PackedBands<T, Shape> packed(sparse, values, batch, bands);
  const Buffer<T> sums(packed.rows * stride);
  for (Index first = 0; first < columns; first += columnsAtOnce) {
    const Index count = lesser(columnsAtOnce, columns - first);
    zero<T>(sums, packed.rows * stride);
    for (Index done = 0; done < count; done += width)
      withConstant<Shape::kVectors>(ceilDiv(count - done, kLanes<T>), [&](auto vectors) {
        packed.template multiply<decltype(vectors)::value>(
            panels + (first + done) * sparse.paddedCols(), sums + done, stride);
      });
    unpack<T>(sums, stride, packed.rows, count, out.at(packed.firstRow, first));
  }
}

template <class T, class Shape>
void multiplyByPanels(const SparseRows &sparse, const Tensor &values, Index batch,
                      const Matrix &dense, Index columns, const Matrix &out, int threads) {
  constexpr Index width = Shape::template kWidth<T>;
  const Index panelSize = sparse.paddedCols() * width, allPanels = ceilDiv(columns, width);
  const Index rounds =
      ceilDiv(allPanels, greater(1, kPackedDenseBytes / sizeof(T) / greater(1, panelSize)));
  const Index roundColumns = ceilDiv(allPanels, rounds) * width;
  const Buffer<T> panels(roundColumns * sparse.paddedCols());

  const Index weightBytes = sparse.blockCount() * sparse.height * sparse.width * sizeof(T);
  const Index wanted = threads == 1 ? 1 : 4 * threads;
  const Index rowParts =
      lesser(sparse.bandCount(),
             roundUp(greater(wanted, ceilDiv(weightBytes, usesSlabs(sparse) ? kSlabWeightBytes
                                                                            : kTaskWeightBytes)),
                     threads));
  // A very long row is a large task, unless the columns are divided too.
  const Index longest = threads == 1 ? 0 : sparse.mostBlocks({0, sparse.bandCount()});
  const Index wantedColumnParts =
      greater(ceilDiv(wanted, rowParts),
              ceilDiv(2 * wanted * longest, greater(1, sparse.blocksBefore(sparse.bandCount()))));
  const Index bandsAtOnce = kTaskRows / lesser(sparse.height, SparseRows::kBandRows);

  for (Index first = 0; first < columns; first += roundColumns) {
    const Index count = lesser(roundColumns, columns - first), panelCount = ceilDiv(count, width);
    const auto packRows = [&](Index panel, Range rows, T *to) {
      const Range across = piece(panel, width, count);
      sparse.forEachRun(rows, [&](Range run, Index source) {
        pack(dense.at(source, first + across.begin), run.size(), across.size(),
             to + (run.begin - rows.begin) * width, width, width);
      });
    };
    packPanels<T>(dense, sparse.cols, sparse.paddedCols(), panelCount, width, panels, threads,
                  packRows);
    const Index partPanels = ceilDiv(panelCount, wantedColumnParts);
    const Index columnParts = ceilDiv(panelCount, partPanels);
    parallelFor(rowParts * columnParts, threads, [&](Index task) {
      const Range bands = sparse.share(task / columnParts, rowParts);
      const Range across = piece(task % columnParts, partPanels * width, count);
      const Index step = ceilDiv(bands.size(), greater(1, ceilDiv(bands.size(), bandsAtOnce)));
      for (Index band = bands.begin; band < bands.end; band += step)
        multiplyBands<T, Shape>(sparse, values, batch, {band, lesser(band + step, bands.end)},
                                panels + across.begin * sparse.paddedCols(), across.size(),
                                out.at(0, first + across.begin));
    });
  }
}

template <class T> void matmul(const Layout &layout, const Matmul &problem, int threads) {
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
    if (suitsRectangles(whole, columns))
      return multiplyByRectangles<T>(whole, values, batch, dense, columns, out, team);
    withoutEmptyColumns(whole, columns, [&](const SparseRows &sparse) {
      if (columns <= thinColumns<T>(sparse)) {
        const ThinProduct<T> product(sparse, values, batch, dense, columns, out);
        const Index parts = team == 1 ? 1 : 4 * team;
        parallelFor(parts, team, [&](Index part) { product.run(sparse.share(part, parts)); });
      } else if (sparse.height == 1 && columns > BlockTile::kWidth<T>) {
        multiplyByPanels<T, RowTile>(sparse, values, batch, dense, columns, out, team);
      } else {
        multiplyByPanels<T, BlockTile>(sparse, values, batch, dense, columns, out, team);
      }
    });
  });
}

} // namespace
} // namespace popsparse_py::cpu
