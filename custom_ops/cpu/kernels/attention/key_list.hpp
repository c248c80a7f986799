// Which keys a panel of queries attends to. The layout, the selection, the key mask and the
// segments are merged into one list of keys with a bit for each query; a key that no query attends
// to is never read.
#pragma once

#include "../simd/prefetch.hpp"
#include "block_indices.hpp"
#include "query_panels.hpp"
#include "score_mods.hpp"

namespace popsparse_py::cpu {
namespace {

/// Some of a panel's keys, in rising order.
struct KeyChunk {
  const std::int32_t *keys;
  const QueryBits *seenBy;
  Index count;
  Index following = 0; ///< How many keys the next chunk has. They follow these in `keys`.

  /// Has `prefetcher` fetch the next chunk's keys and values.
  template <class T> void lookAhead(const Head &head, Prefetcher &prefetcher) const {
    prefetcher.clear();
    prefetcher.add<T>(head.values(), keys + count, following, head.valueDim);
    prefetcher.add<T>(head.keys(), keys + count, following, head.dim);
  }

  /// Calls `f(run)` for each run of consecutive keys within `range`, by position in the chunk.
  template <class F> void forEachRun(Range range, const F &f) const {
    const Index last = range.end - 1;
    for (Index first = range.begin, end; first <= last; first = end) {
      end = keys[last] - keys[first] == last - first ? last + 1 : first + 1;
      while (end <= last && keys[end] == keys[end - 1] + 1)
        ++end;
      f(Range{first, end});
    }
  }

  /// Copies these keys' rows of `from` into scratch.
  template <class T>
  void packRows(const Matrix &from, Index cols, T *to, Index stride, Index paddedCols = 0) const {
    forEachRun({0, count}, [&](Range run) {
      pack(from.at(keys[run.begin], 0), run.size(), cols, to + run.begin * stride, stride,
           paddedCols);
    });
  }
};

class KeyList {
public:
  /// With room for any of `range`, taken `step` queries at a time.
  KeyList(const Layout &layout, const Head &head, const QueryPanels &panels, Range range,
          Index step)
      : layout_(layout), head_(head), problem_(head.problem), panels_(panels), lists_(head),
        mostBlocks_(lists_.exist() ? lists_.mostBlocks(lesser(step, layout.rows))
                                   : panels.mostBlocks(range)),
        capacity_(lesser(lesser(mostBlocks_, layout.cols) *
                             (lists_.exist() ? lists_.width : layout.blockWidth),
                         layout.cols)),
        entries_(lists_.exist() ? 0 : mostBlocks_), listed_(lists_.exist() ? 2 * mostBlocks_ : 0),
        keys_(capacity_), seenBy_(capacity_) {}

  /// `queries` are a panel's, or some of those.
  void collect(Range queries) {
    count_ = 0;
    if (lists_.exist())
      collectSelected(queries);
    else if (queries.size() == 1 && layout_.blockHeight == 1 && layout_.blockWidth == 1)
      collectElements(panels_.blocks(queries.begin));
    else
      collectBlocks(queries);
    if (problem_.keyMask.data || problem_.kSegments.data)
      applySampleMasks(queries);
    if (problem_.isSecondPass && problem_.q.dtype == DType::Float64)
      applyBiasMasks<double>(queries.begin);
    else if (problem_.isSecondPass)
      applyBiasMasks<float>(queries.begin);
  }

  /// The position after the last key.
  Index end() const { return count_ ? keys_[count_ - 1] + 1 : 0; }

  /// Calls `f(chunk)` for pieces of at most `most` keys, of nearly equal size.
  template <class F> void forEachChunk(Index most, const F &f) const {
    const Index step = count_ <= most ? count_ : ceilDiv(count_, ceilDiv(count_, most));
    for (Index first = 0; first < count_; first += step)
      f(KeyChunk{keys_ + first, seenBy_ + first, lesser(step, count_ - first),
                 clamped(count_ - first - step, 0, step)});
  }

private:
  struct Entry {
    std::int32_t col, row, block;
  };

  void collectElements(Range blocks) {
    count_ = blocks.size();
    for (Index n = 0; n < count_; ++n)
      keys_[n] = layout_.blockCols[blocks.begin + n], seenBy_[n] = 1;
  }

  void collectBlocks(Range queries) {
    const Range rows = panels_.blockRows(queries);
    Entry *const entries = entries_;
    Index blocks = 0;
    for (Index row = rows.begin; row < rows.end; ++row)
      for (Index block = panels_.blocks(row).begin; block < panels_.blocks(row).end; ++block)
        entries[blocks++] = {layout_.blockCols[block], std::int32_t(row), std::int32_t(block)};
    if (rows.size() > 1)
      std::sort(entries, entries + blocks,
                [](const Entry &a, const Entry &b) { return a.col < b.col; });
    for (Index n = 0; n < blocks;) {
      const Range keys = piece(entries[n].col, layout_.blockWidth, layout_.cols);
      QueryBits *const seenBy = seenBy_ + count_;
      zero(seenBy, keys.size());
      for (const std::int32_t col = entries[n].col; n < blocks && entries[n].col == col; ++n)
        addBlock(entries[n], queries, seenBy, keys.size());
      keepSeen(keys, seenBy);
    }
  }

  void addBlock(const Entry &entry, Range queries, QueryBits *seenBy, Index keys) const {
    const Index height = layout_.blockHeight, top = entry.row * height;
    const Index first = greater(top, queries.begin),
                count = lesser(top + height, queries.end) - first;
    const Index lane = first - queries.begin;
    if (const std::uint8_t *tile = panels_.transposedTile(entry.block))
      for (Index key = 0; key < keys; ++key)
        seenBy[key] |= readBits(tile, key * height + first - top, count) << lane;
    else
      for (Index key = 0; key < keys; ++key)
        seenBy[key] |= lowBits(count) << lane;
  }

  /// The listed keys, less what the layout masks. Its other blocks are never visited.
  void collectSelected(Range queries) {
    // An item is a block, and below it the first lane of the queries that list it.
    constexpr int laneBits = 6;
    std::uint64_t *items = listed_;
    QueryBits lanesFrom[kPanelQueries];
    Index count = 0;
    for (Index query = queries.begin, end; query < queries.end; query = end) {
      const Index row = query / lists_.height, lane = query - queries.begin;
      end = lesser((row + 1) * lists_.height, queries.end);
      lanesFrom[lane] = lowBits(end - query) << lane;
      lists_.forEachBlock(row, [&](Index block) { items[count++] = block << laneBits | lane; });
    }
    items = sortByBlock(items, items + mostBlocks_, count, laneBits, lists_.blocks);
    Index listed = 0;
    for (Index n = 0; n < count;) {
      const std::uint64_t block = items[n] >> laneBits;
      QueryBits bits = 0;
      for (; n < count && items[n] >> laneBits == block; ++n)
        bits |= lanesFrom[items[n] % kPanelQueries];
      const Range keys = lists_.keys(block);
      for (Index key = keys.begin; key < keys.end; ++key)
        append(listed, key, bits);
    }
    count_ = listed;
    const Range rows = panels_.blockRows(queries);
    for (Index row = rows.begin; row < rows.end; ++row)
      applyBlockRow(row, queries);
    count = 0;
    for (Index n = 0; n < count_; ++n)
      append(count, keys_[n], seenBy_[n]);
    count_ = count;
  }

  /// Clears the bits that one block row of the layout does not keep.
  void applyBlockRow(Index row, Range queries) const {
    const Index height = layout_.blockHeight, width = layout_.blockWidth, top = row * height;
    const Index first = greater(top, queries.begin), lane = first - queries.begin;
    const Index lanes = lesser(top + height, queries.end) - first;
    const QueryBits others = ~(lowBits(lanes) << lane);
    const Range blocks = panels_.blocks(row);
    for (Index n = 0; n < count_;) {
      const Index col = keys_[n] / width, left = col * width, block = panels_.find(blocks, col);
      const bool isStored = block < blocks.end && layout_.blockCols[block] == col;
      const std::uint8_t *const tile = isStored ? panels_.transposedTile(block) : nullptr;
      for (; n < count_ && keys_[n] < left + width; ++n)
        if (tile)
          seenBy_[n] &= others | readBits(tile, (keys_[n] - left) * height + first - top, lanes)
                                     << lane;
        else if (!isStored)
          seenBy_[n] &= others;
    }
  }

  /// Appends without a branch: an unseen key is overwritten by the next.
  void append(Index &count, Index key, QueryBits bits) const {
    keys_[count] = std::int32_t(key);
    seenBy_[count] = bits;
    count += bits != 0;
  }

  void keepSeen(Range keys, const QueryBits *seenBy) {
    Index count = count_;
    for (Index key = keys.begin; key < keys.end; ++key)
      append(count, key, seenBy[key - keys.begin]);
    count_ = count;
  }

  void applySampleMasks(Range queries) {
    Index count = 0;
    std::int64_t segment = 0;
    QueryBits inSegment = ~QueryBits(0);
    for (Index n = 0; n < count_; ++n) {
      const Index key = keys_[n];
      if (problem_.kSegments.data && (n == 0 || head_.keySegment(key) != segment)) {
        segment = head_.keySegment(key);
        inSegment = 0;
        for (Index lane = 0; lane < queries.size(); ++lane)
          inSegment |= QueryBits(head_.querySegment(queries.begin + lane) == segment) << lane;
      }
      append(count, key, head_.isMasked(key) ? 0 : seenBy_[n] & inSegment);
    }
    count_ = count;
  }

  /// Drops the keys that a bias of -inf masks for the list's only query.
  template <class T> __attribute__((noinline)) void applyBiasMasks(Index query) {
    const RelativeBias<T> table(head_);
    Index count = 0;
    for (Index n = 0; n < count_; ++n) {
      const Index key = keys_[n];
      bool isMasked = problem_.relativeBias.data && table[table.slot(key, query)] == -kInfinity<T>;
      if (problem_.bias.data)
        withElements<T>(head_.rows(problem_.bias, query).at(0, key),
                        [&](const auto *bias) { isMasked |= loadOne<T>(bias) == -kInfinity<T>; });
      append(count, key, !isMasked);
    }
    count_ = count;
  }

  const Layout &layout_;
  const Head &head_;
  const Attention &problem_;
  const QueryPanels &panels_;
  const BlockLists lists_;
  const Index mostBlocks_, capacity_;
  const Buffer<Entry> entries_;
  const Buffer<std::uint64_t> listed_;
  const Buffer<std::int32_t> keys_;
  const Buffer<QueryBits> seenBy_;
  Index count_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
