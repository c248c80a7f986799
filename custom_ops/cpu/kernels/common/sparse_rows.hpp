// One sparse matrix, or its transpose, seen as bands of rows whose blocks can be laid side by side.
#pragma once

#include "matrix.hpp"

namespace popsparse_py::cpu {
namespace {

/// Some rows of one block row, and some of its blocks.
struct Band {
  Index row, rows; ///< In the matrix; the part of a block beyond the last row is left out.
  Index rowInBlock;
  Range blocks;
};

class SparseRows {
public:
  /// Tall blocks are cut into bands of this many rows, to bound scratch and share out the work.
  static constexpr Index kBandRows = 64;

  SparseRows(const Layout &layout, Index group, bool byColumns = false)
      : rows(byColumns ? layout.cols : layout.rows), cols(byColumns ? layout.rows : layout.cols),
        height(byColumns ? layout.blockWidth : layout.blockHeight),
        width(byColumns ? layout.blockHeight : layout.blockWidth), layout_(layout),
        byColumns_(byColumns), gridRows_(ceilDiv(rows, height)),
        bandsPerBlock_(ceilDiv(height, kBandRows)), tileBytes_(ceilDiv(height * width, 32) * 4),
        offsets_((byColumns ? layout.colOffsets : layout.rowOffsets) + group * gridRows_),
        lines_((byColumns ? layout.blockRows : layout.blockCols) + offsets_[0]) {}

  /// `whole` with only the `count` block columns in `sources`. `lines` gives each block its new
  /// one.
  SparseRows(const SparseRows &whole, const std::int32_t *lines, const std::int32_t *sources,
             Index count)
      : SparseRows(whole) {
    cols = count ? (count - 1) * width + lesser(width, whole.cols - sources[count - 1] * width) : 0;
    lines_ = lines, sources_ = sources;
  }

  Index rows, cols, height, width;

  Index bandCount() const { return gridRows_ * bandsPerBlock_; }
  Index blockCount() const { return offsets_[gridRows_] - offsets_[0]; }
  Index paddedCols() const { return roundUp(cols, width); }
  Index gridCols() const { return ceilDiv(cols, width); }
  std::int32_t blockColumn(Index block) const { return lines_[block - offsets_[0]]; }
  Index firstColumn(Index block) const { return blockColumn(block) * width; }

  /// Where a column is in the layout, and so in the dense operand.
  Index source(Index column) const {
    return sources_ ? sources_[column / width] * width + column % width : column;
  }

  /// Calls `f(run, source)` for each run of `columns` that lies together in the dense operand.
  template <class F> POPSPARSE_INLINE void forEachRun(Range columns, const F &f) const {
    for (Index first = columns.begin, end = columns.end; first < columns.end; first = end) {
      if (sources_) {
        Index next = first / width + 1;
        while (next * width < columns.end && sources_[next] == sources_[next - 1] + 1)
          ++next;
        end = lesser(next * width, columns.end);
      }
      f(Range{first, end}, source(first));
    }
  }

  /// With `overhang`, the band includes the rows of its blocks that lie beyond the matrix.
  Band band(Index n, bool overhang = false) const {
    const Index blockRow = bandsPerBlock_ == 1 ? n : n / bandsPerBlock_;
    const Index rowInBlock = (n - blockRow * bandsPerBlock_) * kBandRows;
    const Index row = blockRow * height + rowInBlock,
                count = lesser(kBandRows, height - rowInBlock);
    return {overhang ? row : lesser(row, rows),
            overhang ? count : clamped(rows - row, 0, count),
            rowInBlock,
            {offsets_[blockRow], offsets_[blockRow + 1]}};
  }

  Range rowsOf(Range bands) const {
    const Band last = band(bands.end - 1);
    return {band(bands.begin).row, last.row + last.rows};
  }

  Range blocksOf(Range bands) const {
    return {offsets_[bands.begin / bandsPerBlock_], offsets_[ceilDiv(bands.end, bandsPerBlock_)]};
  }

  /// The blocks of all bands before band n.
  Index blocksBefore(Index n) const {
    const Index blockRow = n / bandsPerBlock_, inside = n % bandsPerBlock_;
    return (offsets_[blockRow] - offsets_[0]) * bandsPerBlock_ +
           (inside ? inside * (offsets_[blockRow + 1] - offsets_[blockRow]) : 0);
  }

  /// The n-th of `parts` ranges of bands with about as many stored blocks.
  Range share(Index n, Index parts) const {
    return shareOfWork(n, parts, bandCount(), [&](Index b) { return blocksBefore(b) + b; });
  }

  Index mostBlocks(Range bands) const {
    Index most = 0;
    for (Index n = bands.begin; n < bands.end; ++n)
      most = greater(most, band(n).blocks.size());
    return most;
  }

  /// The leading ones of `blocks` that start before `column`.
  Range blocksLeftOf(Range blocks, Index column) const {
    if (column >= cols)
      return blocks;
    Index low = blocks.begin, high = blocks.end;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (firstColumn(middle) < column)
        low = middle + 1;
      else
        high = middle;
    }
    return {blocks.begin, low};
  }

  /// Writes the column of each word along `blocks`, where a block is `words` wide.
  void listColumns(Range blocks, Index words, std::uint32_t *columns) const {
    if (words == 1) {
      std::memcpy(columns, lines_ + (blocks.begin - offsets_[0]), blocks.size() * sizeof *columns);
      return;
    }
    for (Index block = blocks.begin; block < blocks.end; ++block)
      for (Index c = 0, first = blockColumn(block) * words; c < words; ++c)
        *columns++ = std::uint32_t(first + c);
  }

  /// Null if the block is full.
  const std::uint8_t *tile(Index block) const {
    const std::int32_t id = layout_.tileIds[stored(block)];
    return id == kFullTile ? nullptr : layout_.tiles + id * tileBytes_;
  }

  /// Whether the mask keeps this element of a block.
  bool keeps(Index block, Index row, Index col) const {
    const std::uint8_t *bits = tile(block);
    return !bits || readBits(bits, byColumns_ ? col * height + row : row * width + col, 1);
  }

  /// Lays a band's blocks side by side in `to`, with `fill` in the masked slots.
  template <class T>
  void gather(const Tensor &values, Index batch, const Band &band, T fill, T *to,
              Index stride) const {
    const Matrix from = firstBlock(values, batch, band);
    const Index step = values.stride[1], count = band.blocks.size(), across = width;
    withElements<T>(from, [&](const auto *source) {
      if (isOneRun(values)) {
        copyRun<T>(source + band.blocks.begin * step, to, count * across);
      } else if (height * width == 1) {
        for (Index n = 0; n < count; ++n)
          copyOne(source + stored(band.blocks.begin + n) * step, to + n);
      } else if (across == 4 && from.colStride == 1) {
        for (Index n = 0, rows = band.rows; n < count; ++n) {
          const auto *row = source + stored(band.blocks.begin + n) * step;
          for (Index r = 0; r < rows; ++r, row += from.rowStride)
            copyFour(row, to + n * 4 + r * stride);
        }
      } else {
        for (Index n = 0; n < count; ++n)
          copyMatrix<T>(source + stored(band.blocks.begin + n) * step, from.rowStride,
                        from.colStride, to + n * across, stride, 1, band.rows, across);
      }
    });
    mask(band, fill, to, stride);
  }

  /// The reverse, with zeros in the masked slots of both.
  template <class T>
  void scatter(T *from, Index stride, const Band &band, const Tensor &values, Index batch) const {
    mask(band, T(0), from, stride);
    const Matrix to = firstBlock(values, batch, band);
    const Index step = values.stride[1], count = band.blocks.size(), across = width;
    withElements<T>(to, [&](auto *target) {
      if (isOneRun(values))
        return copyRun<T>(from, target + band.blocks.begin * step, count * across);
      for (Index n = 0; n < count; ++n)
        copyMatrix<T>(from + n * across, stride, 1, target + stored(band.blocks.begin + n) * step,
                      to.rowStride, to.colStride, band.rows, across);
    });
  }

  /// Zeroes the rows of a band's blocks that lie beyond the matrix. Each block is contiguous.
  template <class T> void clearOverhang(const Band &band, const Tensor &values, Index batch) const {
    const Index beyond = lesser(kBandRows, height - band.rowInBlock) - band.rows;
    if (beyond == 0)
      return;
    const Matrix to = firstBlock(values, batch, band).at(band.rows, 0);
    const Index runs = byColumns_ ? width : 1, length = beyond * width / runs;
    withElements<T>(to, [&](auto *target) {
      for (Index block = band.blocks.begin; block < band.blocks.end; ++block)
        for (Index n = 0; n < runs; ++n)
          zero(target + stored(block) * values.stride[1] + n * to.colStride, length);
    });
  }

private:
  Index stored(Index block) const { return byColumns_ ? layout_.storageOrder[block] : block; }

  Matrix firstBlock(const Tensor &values, Index batch, const Band &band) const {
    const Matrix block = matrixOf(values, batch, 0);
    return (byColumns_ ? block.transposed() : block).at(band.rowInBlock, 0);
  }

  bool isOneRun(const Tensor &values) const {
    return !byColumns_ && height == 1 && values.stride[1] == width &&
           (width == 1 || values.stride[3] == 1);
  }

  template <class T> void mask(const Band &band, T fill, T *values, Index stride) const {
    if (layout_.numTiles == 0)
      return;
    const Index rowBits = byColumns_ ? 1 : width, colBits = byColumns_ ? height : 1;
    for (Index block = band.blocks.begin; block < band.blocks.end; ++block, values += width)
      if (const std::uint8_t *bits = tile(block))
        for (Index r = 0; r < band.rows; ++r)
          fillMasked(bits, (band.rowInBlock + r) * rowBits, colBits, values + r * stride, width,
                     fill);
  }

  const Layout &layout_;
  const bool byColumns_;
  const Index gridRows_, bandsPerBlock_, tileBytes_;
  const std::int32_t *const offsets_, *lines_, *sources_ = nullptr;
};

/// Calls `task(batch, group, threads)` for each matrix. Groups with no block are next to no work,
/// so they do not count when the threads are shared out.
template <class Task>
void forEachMatrix(const Layout &layout, Index batches, int threads, const Task &task) {
  const auto isEmpty = [&](Index group) { return SparseRows(layout, group).blockCount() == 0; };
  Index busy = 0;
  for (Index group = 0; threads > 1 && group < layout.groups; ++group)
    busy += !isEmpty(group);
  const Index count = batches * layout.groups;
  const auto run = [&](Index n, int team) { task(n / layout.groups, n % layout.groups, team); };
  if (threads == 1 || count < 4 * threads || batches * busy >= 4 * threads)
    return forEachProblem(count, threads, run);
  parallelFor(count, threads, [&](Index n) {
    if (isEmpty(n % layout.groups))
      run(n, 1);
  });
  for (Index n = 0; n < count; ++n)
    if (!isEmpty(n % layout.groups))
      run(n, threads);
}

} // namespace
} // namespace popsparse_py::cpu
