// Rows' scores of blocks, and the choice of the best. It searches for the threshold that just lets
// enough through, by counting, which unlike a heap or a sort has almost no branches. A vector of
// rows search together, since each step of one row would wait for the one before.
#pragma once

#include "../simd/vec.hpp"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

namespace popsparse_py::cpu {
namespace {

template <class T> class Ranking {
public:
  Ranking(Index blocks, Index budget)
      : budget_(budget), stride_(paddedStride<T>(roundUp(blocks, kLanes<T>))), scores_(stride_),
        states_(stride_), ranks_(kLanes<T> * stride_), passed_(stride_ + kLanes<std::int32_t>) {
    std::fill_n(&scores_[0], stride_, 0);
    std::fill_n(&states_[0], stride_, kUnseen);
  }

  /// One of the row's queries attends to these blocks; `scores` is indexed by block, and is read in
  /// whole vectors.
  void add(Range blocks, const T *scores) {
    T *const totals = scores_;
    Rank *const states = states_;
    const Range span = wholeVectors(blocks);
    for (Index n = span.begin; n < span.end; n += kLanes<T>) {
      const IntVec<T> inside = lanesInside(blocks, n), state = load(states + n);
      store(totals + n, load(totals + n) + (inside ? load(scores + n) : Vec<T>{}));
      store(states + n, inside ? larger(state, IntVec<T>{}) : state);
    }
    span_ = hull(span_, span);
  }

  /// For blocks that have been added.
  void force(Range blocks) const {
    for (Index n = wholeVectors(blocks).begin; n < blocks.end; n += kLanes<T>)
      store(states_ + n, lanesInside(blocks, n) ? splat(kForced) : load(states_ + n));
  }

  /// Starts the next row. By the next `flush`, `chosen` has the best in rising order, then -1.
  void endRow(std::int64_t *chosen) {
    Rank *const ranks = ranks_ + waiting_ * stride_, *const states = states_;
    T *const totals = scores_;
    IntVec<T> low = splat(kForced), high = splat(kUnseen), forced = {}, seen = {};
    for (Index n = span_.begin, end = span_.end; n < end; n += kLanes<T>) {
      const IntVec<T> own = ranksOf(load(totals + n)), state = load(states + n);
      const IntVec<T> lower = own < low ? own : low, higher = larger(own, high);
      low = state == 0 ? lower : low, high = state == 0 ? higher : high;
      forced = state > 0 ? forced + 1 : forced, seen = state >= 0 ? seen + 1 : seen;
      store(ranks + n, state == 0 ? own : state);
      store(totals + n, Vec<T>{});
      store(states + n, splat(kUnseen));
    }
    const Index forcedCount = sumLanes<Rank>(forced);
    if (forcedCount > budget_)
      throw std::invalid_argument(
          "keys allows " + std::to_string(budget_) + " blocks, but a row's first and local keys " +
          "lie in " + std::to_string(forcedCount) + ": raise keys, or lower first or local");
    lows_[waiting_] = forcedCount == budget_ ? kForced : ~largestLane<Rank>(~low);
    highs_[waiting_] = sumLanes<Rank>(seen) <= budget_ ? kUnseen + 1 : largestLane<Rank>(high) + 1;
    for (Index n = 0; n < budget_; n += kCacheLine<std::int64_t>)
      __builtin_prefetch(chosen + n, 1);
    rows_[waiting_++] = {std::exchange(span_, {0, 0}), chosen};
    if (waiting_ == kLanes<T>)
      flush();
  }

  void flush() {
    const IntVec<T> least = thresholds(load(lows_), load(highs_), (1u << waiting_) - 1);
    for (int row = 0; row < waiting_; ++row)
      write(row, least[row]);
    waiting_ = 0;
  }

private:
  /// Integers in the order of the scores, with room at both ends.
  using Rank = IntOf<T>;
  static constexpr Rank kUnseen = std::numeric_limits<Rank>::min();
  static constexpr Rank kForced = std::numeric_limits<Rank>::max();

  struct Row {
    Range span;
    std::int64_t *chosen;
  };

  static Range wholeVectors(Range blocks) {
    return {blocks.begin & -Index(kLanes<T>), roundUp(blocks.end, kLanes<T>)};
  }

  static POPSPARSE_INLINE IntVec<T> lanesInside(Range blocks, Index first) {
    using Unsigned = std::make_unsigned_t<Rank>;
    return Vec<Unsigned>(laneNumbers<T>() + Rank(first - blocks.begin)) < Unsigned(blocks.size());
  }

  /// NaN ranks with infinity, so that it shows in attention's result. Both zeros rank alike.
  static IntVec<T> ranksOf(Vec<T> scores) {
    const IntVec<T> bits = bitCast<IntVec<T>>(scores < kInfinity<T> ? scores : splat(kInfinity<T>));
    return bits < 0 ? -(bits & kForced) : bits;
  }
  static Vec<T> scoresOf(IntVec<T> ranks) {
    return ranks < 0 ? -bitCast<Vec<T>>(-(ranks | 1)) : bitCast<Vec<T>>(ranks);
  }

  /// How many of a row's ranks reach `least`, spread over the lanes.
  POPSPARSE_INLINE IntVec<T> countFrom(int row, Rank least) const {
    const Rank *const ranks = ranks_ + row * stride_;
    IntVec<T> counts = {};
#pragma GCC unroll 4
    for (Index n = rows_[row].span.begin; n < rows_[row].span.end; n += kLanes<T>)
      counts = load(ranks + n) >= least ? counts + 1 : counts;
    return counts;
  }

  /// A row in each lane. Those with no bit in `wanted` get 0.
  IntVec<T> countsFrom(IntVec<T> least, unsigned wanted) const {
    IntVec<T> counts[kLanes<T>] = {};
    for (; wanted; wanted &= wanted - 1) {
      const int row = __builtin_ctz(wanted);
      counts[row] = countFrom(row, least[row]);
    }
    return sumEach<Rank>(counts);
  }

  /// For each row, the least rank in [low, high) that is chosen, or any that parts the chosen from
  /// the others.
  IntVec<T> thresholds(IntVec<T> low, IntVec<T> high, unsigned rows) const {
    const Rank budget = Rank(budget_);
    // Halving the scores is quicker, as most ranks lie near zero. Halving the ranks always ends.
    for (int pass = 0;; ++pass) {
      const IntVec<T> isOpen = low < high - 1;
      if (!(rows &= laneMask<T>(isOpen)))
        return low;
      IntVec<T> middle =
          pass < 24 ? ranksOf(scoresOf(low) / 2 + scoresOf(high) / 2) : (low >> 1) + (high >> 1);
      middle = larger(middle, low - isOpen); // true is -1, and a closed lane must not overflow
      middle = middle < high ? middle : high - 1;
      const IntVec<T> counts = countsFrom(middle, rows);
      low = (isOpen & (counts >= budget)) ? middle : low;
      high = (isOpen & (counts <= budget)) ? middle : high;
    }
  }

  void write(int row, Rank least) const {
    const Rank *const ranks = ranks_ + row * stride_;
    const auto [span, chosen] = rows_[row];
    std::int32_t *const passed = passed_, *end = passed;
    for (Index n = span.begin; n < span.end; n += kLanes<T>)
      end = appendLanes<T>(laneMask<T>(load(ranks + n) >= least), std::int32_t(n), end);
    if (end - passed > budget_) { // ties go to the lower index
      Index ties = budget_ - sumLanes<Rank>(countFrom(row, least + 1));
      const std::int32_t *const last = std::exchange(end, passed);
      for (const std::int32_t *block = passed; block != last; ++block)
        if (ranks[*block] > least || ties-- > 0)
          *end++ = *block;
    }
    std::fill(std::copy(passed, end, chosen), chosen + budget_, -1);
  }

  const Index budget_, stride_;
  // The current row. A block's state is 0 if it is seen and not forced.
  const Buffer<T> scores_;
  const Buffer<Rank> states_;
  Range span_ = {0, 0}; // of whole vectors; all other blocks are unseen
  // The rows that wait for `flush`, with the range in which their thresholds lie.
  const Buffer<Rank> ranks_;
  Row rows_[kLanes<T>];
  Rank lows_[kLanes<T>] = {}, highs_[kLanes<T>] = {};
  int waiting_ = 0;
  const Buffer<std::int32_t> passed_;
};

} // namespace
} // namespace popsparse_py::cpu
