// SpMM by panels. The dense side is packed into narrow panels. Each task lays the blocks
// of its rows side by side, which turns any block size, dtype, mask or transpose into the same
// small dense products, and runs them against one panel after another.
//
// An `Operands` says how both sides become words, and what becomes of the sums:
//   gather(band, to, stride)               lays blocks side by side; may overrun by a vector
//   pack(columns, width, panels, threads)  fills panels of `panelWords` x `width`
//   Results(operands, bands).write(sums, stride, columns)
#pragma once

#include "../common/packing.hpp"
#include "../common/sparse_rows.hpp"
#include "../simd/register_tile.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kTaskWeightBytes = 256 << 10; // a task's packed weights, which should stay in L2
constexpr Index kTaskRows = 512;
constexpr Index kLookAhead = 48; // panel rows to prefetch ahead
// Blocks lower than a tile do too little with a panel row to hide its way from L3. They take the
// panel in slabs that stay in L2, and stream more weights past each.
constexpr Index kSlabBytes = 128 << 10, kSlabWeightBytes = 1 << 20;

inline bool usesSlabs(const SparseRows &sparse) { return sparse.height < BlockTile::kRows; }

/// The rows of a panel. Each block column starts at a word.
template <class W> Index panelWords(const SparseRows &sparse) {
  return sparse.gridCols() * wordsFor<W>(sparse.width);
}

/// The rows of a panel that some blocks select.
template <class W, Index Width, bool Prefetch> struct SelectedRows {
  const W *panel;
  const std::uint32_t *columns;

  POPSPARSE_INLINE const W *operator()(Index k) const {
    if constexpr (Prefetch) {
      POPSPARSE_UNROLL
      for (Index n = 0; n < Width; n += kCacheLine<W>)
        __builtin_prefetch(panel + columns[k + kLookAhead] * Width + n);
    }
    return panel + columns[k] * Width;
  }
};

/// The weights of some bands, packed in the order of use.
template <class W, class Shape> class PackedBands {
public:
  static constexpr Index kWidth = Shape::template kWidth<W>;

  template <class Operands>
  PackedBands(const SparseRows &sparse, const Operands &operands, Range bands)
      : firstRow(sparse.rowsOf(bands).begin), rows(sparse.rowsOf(bands).size()),
        blockWords_(wordsFor<W>(sparse.width)),
        blocks_(sparse.blocksBefore(bands.end) - sparse.blocksBefore(bands.begin)),
        blocksAtOnce_(greater(1, kLongestSum / blockWords_)),
        slabs_(clamped(
            usesSlabs(sparse) ? ceilDiv(panelWords<W>(sparse) * kWidth * sizeof(W), kSlabBytes) : 1,
            1, blocks_ * blockWords_ / bands.size() / 32)),
        segments_(bands.size() * slabs_ + blocks_ / blocksAtOnce_),
        columns_(blocks_ * blockWords_ + kLookAhead),
        weights_(blocks_ * blockWords_ * lesser(sparse.height, SparseRows::kBandRows) + kLanes<W>) {
    W *weights = weights_;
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
          const Index depth = band.blocks.size() * blockWords_;
          operands.gather(band, weights, depth);
          sparse.listColumns(band.blocks, blockWords_, columns);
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
  template <int Vectors> void multiply(const W *panel, SumOf<W> *sums, Index stride) const {
    using Tile = std::conditional_t<Vectors == 1 && (Shape::kRows > 1), NarrowTile,
                                    TileShape<Shape::kRows, Vectors>>;
    const W *weights = weights_;
    const std::uint32_t *columns = columns_;
    for (Index n = 0; n < segmentCount_; ++n) {
      const Segment segment = segments_[n];
      for (Index k = 0; k < segment.depth; k += kLongestSum) {
        const Index depth = lesser(kLongestSum, segment.depth - k);
        // The first tile brings the panel's rows into L1 for the others.
        const Index lead = firstTileRows<Tile>(segment.rows);
        SumOf<W> *target = sums + segment.row * stride;
        multiplyRows<Tile>(lead, Scalars<W>{weights + k, segment.depth, 1},
                           SelectedRows<W, kWidth, (Shape::kRows > 1)>{panel, columns + k}, depth,
                           target, stride, true);
        if (segment.rows > lead)
          multiplyRows<Tile>(segment.rows - lead,
                             Scalars<W>{weights + lead * segment.depth + k, segment.depth, 1},
                             SelectedRows<W, kWidth, false>{panel, columns + k}, depth,
                             target + lead * stride, stride, true);
      }
      weights += Index(segment.rows) * segment.depth;
      columns += segment.depth;
    }
  }

  /// Calls `f(row, words, count)` for each piece of each row. A vector after it can be read.
  template <class F> void forEachRun(const F &f) const {
    const W *weights = weights_;
    for (Index n = 0; n < segmentCount_; ++n)
      for (Index r = 0; r < segments_[n].rows; ++r, weights += segments_[n].depth)
        f(segments_[n].row + r, weights, segments_[n].depth);
  }

private:
  struct Segment {
    int row, rows, depth;
  };

  const Index blockWords_, blocks_, blocksAtOnce_, slabs_;
  const Buffer<Segment> segments_;
  const Buffer<std::uint32_t> columns_;
  const Buffer<W> weights_;
  Index segmentCount_ = 0;
};

/// out[bands][columns] = S[bands] @ the packed panels, which start at the first of `columns`.
template <class Shape, class Operands, class W>
void multiplyBands(const SparseRows &sparse, const Operands &operands, Range bands, const W *panels,
                   Range columns) {
  using T = SumOf<W>;
  constexpr Index width = Shape::template kWidth<T>;
  // Results leave in runs of whole cache lines.
  constexpr Index columnsAtOnce = width % kCacheLine<T> == 0 && width >= 48 ? width : 4 * width;
  const Index stride = paddedStride<T>(lesser(columnsAtOnce, columns.size()));
  const PackedBands<W, Shape> packed(sparse, operands, bands);
  const typename Operands::Results results(operands, packed);
  const Buffer<T> sums(packed.rows * stride);
  for (Index first = 0; first < columns.size(); first += columnsAtOnce) {
    const Index count = lesser(columnsAtOnce, columns.size() - first);
    zero<T>(sums, packed.rows * stride);
    for (Index done = 0; done < count; done += width)
      withConstant<Shape::kVectors>(ceilDiv(count - done, kLanes<T>), [&](auto vectors) {
        packed.template multiply<decltype(vectors)::value>(
            panels + (first + done) * panelWords<W>(sparse), sums + done, stride);
      });
    results.write(sums, stride, {columns.begin + first, columns.begin + first + count});
  }
}

template <class Shape, class Operands>
void multiplyByPanels(const SparseRows &sparse, const Operands &operands, Index columns,
                      int threads) {
  using W = typename Operands::Word;
  constexpr Index width = Shape::template kWidth<W>;
  const Index depth = panelWords<W>(sparse), allPanels = ceilDiv(columns, width);
  const Index rounds =
      ceilDiv(allPanels, greater(1, kPackedDenseBytes / sizeof(W) / greater(1, depth * width)));
  const Index roundColumns = ceilDiv(allPanels, rounds) * width;
  const Buffer<W> panels(roundColumns * depth);

  const Index weightBytes =
      sparse.blockCount() * sparse.height * wordsFor<W>(sparse.width) * sizeof(W);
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
    operands.pack({first, first + count}, width, panels, threads);
    const Index partPanels = ceilDiv(panelCount, wantedColumnParts);
    const Index columnParts = ceilDiv(panelCount, partPanels);
    parallelFor(rowParts * columnParts, threads, [&](Index task) {
      const Range bands = sparse.share(task / columnParts, rowParts);
      const Range across = piece(task % columnParts, partPanels * width, count);
      const Index step = ceilDiv(bands.size(), greater(1, ceilDiv(bands.size(), bandsAtOnce)));
      for (Index band = bands.begin; band < bands.end; band += step)
        multiplyBands<Shape>(sparse, operands, {band, lesser(band + step, bands.end)},
                             panels + across.begin * depth,
                             {first + across.begin, first + across.end});
    });
  }
}

} // namespace
} // namespace popsparse_py::cpu
