// The keys that one query can see, as runs of consecutive keys. A causal query has a single run.
#pragma once

#include "../attention/query_panels.hpp"

namespace popsparse_py::cpu {
namespace {

class VisibleKeys {
public:
  /// For any head of the same batch element as `head`.
  VisibleKeys(const Layout &layout, const Head &head)
      : layout_(layout), hasMasks_(head.problem.keyMask.data || head.problem.kSegments.data),
        pieces_(hasMasks_ ? layout.cols : 1), runs_(layout.cols / 2 + 1),
        stretches_(ceilDiv(layout.cols, layout.blockWidth)) {
    if (!hasMasks_)
      pieces_[pieceCount_++] = {{0, layout.cols}, 0};
    for (Index key = 0; key < layout.cols && hasMasks_; ++key) {
      if (head.isMasked(key))
        continue;
      const std::int64_t segment = head.keySegment(key);
      Piece *const last = pieces_ + greater(pieceCount_ - 1, 0);
      if (pieceCount_ > 0 && last->keys.end == key && last->segment == segment)
        ++last->keys.end;
      else
        pieces_[pieceCount_++] = {{key, key + 1}, segment};
    }
  }

  void find(const Head &head, const QueryPanels &panels, Index query) {
    const Index height = layout_.blockHeight, width = layout_.blockWidth;
    const Range blocks = panels.blocks(query / height);
    count_ = 0, segment_ = head.querySegment(query), piece_ = pieces_, pending_ = {0, 0};
    if (blocks.begin != blocks_.begin || blocks.end != blocks_.end)
      readBlockRow(panels, blocks);
    for (Index n = 0; n < stretchCount_; ++n)
      if (const Stretch own = stretches_[n]; own.tile)
        addTileRow(own.tile, query % height * width, own.keys);
      else
        addKept(own.keys);
    flush();
  }

  const Range *begin() const { return runs_; }
  const Range *end() const { return runs_ + count_; }
  /// From the first visible key to past the last.
  Range span() const { return count_ ? Range{runs_[0].begin, runs_[count_ - 1].end} : Range{0, 0}; }

  bool contains(Index key) const {
    const Range *const run = firstEndingAfter(key);
    return run != end() && run->begin <= key;
  }

  /// Calls `f(keys)` for runs that together are the `count` earliest.
  template <class F> void forEarliest(Index count, const F &f) const {
    for (const Range *run = begin(); run != end() && count > 0; count -= run++->size())
      f(Range{run->begin, run->begin + lesser(count, run->size())});
  }

  /// The same for the `count` nearest to `centre`. Of two at one distance, the earlier is nearer.
  template <class F> void forNearest(Index count, Index centre, const F &f) const {
    centre = clamped(centre, -1, layout_.cols); // beyond which the order stays the same
    if (count_ == 1) {
      const Index size = lesser(count, runs_[0].size());
      const Index first = clamped(centre - size / 2, runs_[0].begin, runs_[0].end - size);
      return f(Range{first, first + size});
    }
    const auto within = [&](Index reach) {
      return Range{centre - reach / 2 - reach % 2, centre + reach / 2 + 1};
    };
    // The least reach that holds enough. Each step adds one position, on the left first.
    Index low = 0, high = 2 * count;
    while (high < 4 * layout_.cols && countIn(within(high)) < count)
      low = high + 1, high *= 2;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (countIn(within(middle)) < count)
        low = middle + 1;
      else
        high = middle;
    }
    forEachIn(within(high), f);
  }

private:
  struct Piece {
    Range keys; ///< Unmasked, and in one segment.
    std::int64_t segment;
  };

  /// A block with a tile, or neighbouring full blocks.
  struct Stretch {
    Range keys;
    const std::uint8_t *tile;
  };

  void readBlockRow(const QueryPanels &panels, Range blocks) {
    blocks_ = blocks, stretchCount_ = 0;
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Stretch own = {piece(layout_.blockCols[block], layout_.blockWidth, layout_.cols),
                           panels.tile(block)};
      Stretch *const last = stretches_ + greater(stretchCount_ - 1, 0);
      if (stretchCount_ > 0 && !own.tile && !last->tile && last->keys.end == own.keys.begin)
        last->keys.end = own.keys.end;
      else
        stretches_[stretchCount_++] = own;
    }
  }

  const Range *firstEndingAfter(Index key) const {
    return std::partition_point(begin(), end(), [&](const Range &run) { return run.end <= key; });
  }

  template <class F> void forEachIn(Range keys, const F &f) const {
    for (const Range *run = firstEndingAfter(keys.begin); run != end() && run->begin < keys.end;
         ++run)
      f(Range{greater(run->begin, keys.begin), lesser(run->end, keys.end)});
  }

  Index countIn(Range keys) const {
    Index count = 0;
    forEachIn(keys, [&](Range run) { count += run.size(); });
    return count;
  }

  void addTileRow(const std::uint8_t *tile, Index firstBit, Range keys) {
    for (Index key = keys.begin; key < keys.end; key += 64) {
      std::uint64_t bits = readBits(tile, firstBit + key - keys.begin, lesser(64, keys.end - key));
      while (bits) {
        const std::uint64_t carried = bits + (bits & -bits); // through the lowest run of ones
        addKept({key + __builtin_ctzll(bits), key + (carried ? __builtin_ctzll(carried) : 64)});
        bits &= carried;
      }
    }
  }

  /// Keys that the layout keeps, in rising order.
  POPSPARSE_INLINE void addKept(Range keys) {
    if (keys.begin != pending_.end) {
      flush();
      pending_.begin = keys.begin;
    }
    pending_.end = keys.end;
  }

  /// Adds what the key mask and the segments leave of the pending run.
  void flush() {
    const Piece *const last = pieces_ + pieceCount_;
    piece_ = std::partition_point(piece_, last,
                                  [&](const Piece &x) { return x.keys.end <= pending_.begin; });
    for (const Piece *own = piece_; own != last && own->keys.begin < pending_.end; ++own) {
      const Range run = {greater(own->keys.begin, pending_.begin),
                         lesser(own->keys.end, pending_.end)};
      if (own->segment == segment_ && run.size() > 0)
        runs_[count_++] = run;
    }
  }

  const Layout &layout_;
  const bool hasMasks_;
  const Buffer<Piece> pieces_;
  const Buffer<Range> runs_;        // with a gap between any two
  const Buffer<Stretch> stretches_; // of `blocks_`, which the next queries mostly share
  Range blocks_ = {0, 0};
  Index pieceCount_ = 0, count_ = 0, stretchCount_ = 0;
  const Piece *piece_ = nullptr;
  std::int64_t segment_ = 0;
  Range pending_ = {0, 0};
};

} // namespace
} // namespace popsparse_py::cpu
