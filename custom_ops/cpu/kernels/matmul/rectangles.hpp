// A sparse matrix cut into dense rectangles: neighbouring block columns, and the rows that store
// all of them. In a mixture of experts, a rectangle is an expert and its tokens. Each is one dense
// product, so the dense operand is read once, and only where a block needs it.
#pragma once

#include "used_columns.hpp"

namespace popsparse_py::cpu {
namespace {

class Rectangles {
  struct Member {
    Index band, block;
  };

public:
  static constexpr Index kMostRows = 256, kMostColumns = 4096; // or one block, if that is wider

  struct Rectangle {
    Range members, columns;
    Index rows; ///< Those inside the matrix.
  };

  Rectangles(const SparseRows &sparse, Range bands)
      : sparse_(sparse), used_(sparse, sparse.blocksOf(bands)), starts_(used_.count() + 2),
        members_(sparse.blocksBefore(bands.end) - sparse.blocksBefore(bands.begin)),
        bandsAtOnce_(kMostRows / lesser(sparse.height, SparseRows::kBandRows)),
        rectangles_(used_.count() + sparse.blocksBefore(bands.end) / bandsAtOnce_ -
                    sparse.blocksBefore(bands.begin) / bandsAtOnce_) {
    sortByColumn(bands);
    for (Index first = 0, end = 1; first < used_.count(); first = end++) {
      while (end < used_.count() && (end + 1 - first) * sparse.width <= kMostColumns &&
             continues(end))
        ++end;
      add({starts_[first], starts_[first + 1]}, end - first);
    }
  }

  Index count() const { return count_; }
  Index totalRows() const { return totalRows_; }
  const Rectangle &operator[](Index n) const { return rectangles_[n]; }

  /// Calls `f(band, row)` for each band of a rectangle, cut down to the rectangle's blocks. `row`
  /// is the band's first among the rectangle's rows.
  template <class F> void forEachBand(const Rectangle &rectangle, const F &f) const {
    const Index blocks = ceilDiv(rectangle.columns.size(), sparse_.width);
    for (Index n = rectangle.members.begin, row = 0; n < rectangle.members.end; ++n) {
      Band band = sparse_.band(members_[n].band);
      band.blocks = {members_[n].block, members_[n].block + blocks};
      f(band, row);
      row += band.rows;
    }
  }

private:
  /// A counting sort, after which column n has the members from starts_[n] to starts_[n + 1].
  void sortByColumn(Range bands) {
    const auto forEachBlock = [&](const auto &f) {
      for (Index n = bands.begin; n < bands.end; ++n) {
        const Range blocks = sparse_.band(n).blocks;
        for (Index block = blocks.begin; block < blocks.end; ++block)
          f(used_.numberOf(sparse_.blockColumn(block)), Member{n, block});
      }
    };
    zero<Index>(starts_, used_.count() + 2);
    forEachBlock([&](Index column, Member) { ++starts_[column + 2]; });
    for (Index column = 0; column < used_.count(); ++column)
      starts_[column + 2] += starts_[column + 1];
    forEachBlock([&](Index column, Member member) { members_[starts_[column + 1]++] = member; });
  }

  /// Whether a column adjoins the one before it, and has the same rows.
  bool continues(Index column) const {
    const Member *left = members_ + starts_[column - 1], *right = members_ + starts_[column];
    const Index size = right - left;
    bool same = starts_[column + 1] - starts_[column] == size &&
                sparse_.blockColumn(right->block) == sparse_.blockColumn(left->block) + 1;
    for (Index n = 0; same && n < size; ++n)
      same = left[n].band == right[n].band;
    return same;
  }

  void add(Range members, Index blocks) {
    const Index column = sparse_.firstColumn(members_[members.begin].block);
    const Range columns = {column, lesser(column + blocks * sparse_.width, sparse_.cols)};
    const Index step = ceilDiv(members.size(), ceilDiv(members.size(), bandsAtOnce_));
    for (Index first = members.begin; first < members.end; first += step) {
      Rectangle rectangle = {{first, lesser(first + step, members.end)}, columns, 0};
      for (Index n = first; n < rectangle.members.end; ++n)
        rectangle.rows += sparse_.band(members_[n].band).rows;
      rectangles_[count_++] = rectangle;
      totalRows_ += rectangle.rows;
    }
  }

  const SparseRows &sparse_;
  const UsedColumns used_;
  const Buffer<Index> starts_;
  const Buffer<Member> members_;
  const Index bandsAtOnce_;
  const Buffer<Rectangle> rectangles_;
  Index count_ = 0, totalRows_ = 0;
};

/// Whether rectangles beat packing the dense operand, which has `length` elements for each column.
inline bool suitsRectangles(const SparseRows &sparse, Index length) {
  const double facing = double(sparse.width) * length; // the dense elements that a block meets
  if (length < 32 || facing < 256 || sparse.blockCount() == 0)
    return false;
  // Flat blocks fill a register tile only as rectangles, which then need not be wide.
  constexpr Index wide = 64;
  const bool flat = sparse.height < 4 && length >= 128;
  if (flat && sparse.width >= wide)
    return true;
  // Finding them must cost little beside the work on a block, or beside its share of the packing.
  const Range bands = {0, sparse.bandCount()};
  const Index used = UsedColumns(sparse, sparse.blocksOf(bands)).count();
  const Index blockRows = sparse.blockCount() * lesser(sparse.height, sparse.rows);
  const Index reuse = blockRows / used;
  if (facing < 256 * lesser(reuse, 16) || (reuse > Rectangles::kMostRows && !flat))
    return false;
  // Packing copies each column once. A rectangle copies each row twice, and takes time to set up.
  const Rectangles found(sparse, bands);
  return 2 * found.totalRows() + 16 * found.count() <= used * sparse.width ||
         (flat && blockRows * sparse.width >= wide * found.totalRows());
}

} // namespace
} // namespace popsparse_py::cpu
