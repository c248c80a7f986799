// One row's scores of blocks, and the choice of the best. It searches for the threshold that just
// lets enough through, by counting, which unlike a heap or a sort has almost no branches.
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
  explicit Ranking(Index blocks)
      : scores_(roundUp(blocks, kLanes<T>)), ranks_(roundUp(blocks, kLanes<T>)) {
    std::fill_n(&scores_[0], roundUp(blocks, kLanes<T>), 0);
    std::fill_n(&ranks_[0], roundUp(blocks, kLanes<T>), kUnseen);
  }

  /// One of the row's queries attends to these blocks; `scores` is indexed by block.
  void add(Range blocks, const T *scores) {
    T *const totals = scores_;
    Rank *const ranks = ranks_;
    for (Index n = blocks.begin; n < blocks.end; ++n)
      totals[n] += scores[n], ranks[n] = ranks[n] == kForced ? kForced : 0;
    span_ = hull(span_, {blocks.begin / kLanes<T> * kLanes<T>, roundUp(blocks.end, kLanes<T>)});
  }

  /// For blocks that have been added.
  void force(Range blocks) const { std::fill_n(ranks_ + blocks.begin, blocks.size(), kForced); }

  /// Writes the `budget` best in rising order, then -1, and starts the next row.
  void choose(Index budget, std::int64_t *chosen) {
    const auto [low, high] = rankScores();
    const Index forced = countFrom(kForced);
    if (forced > budget)
      throw std::invalid_argument("keys allows " + std::to_string(budget) +
                                  " blocks, but a row's first and local keys lie in " +
                                  std::to_string(forced) + ": raise keys, or lower first or local");
    const Rank least = forced == budget || low > high ? kForced : threshold(low, high + 1, budget);
    Index ties = least == kForced ? budget : budget - countFrom(least + 1), count = 0;
    for (Index first = span_.begin; first < span_.end; first += 64) {
      std::uint64_t bits = 0;
      for (Index n = first; n < lesser(first + 64, span_.end); n += kLanes<T>)
        bits |= std::uint64_t(laneMask<T>(load(ranks_ + n) >= least)) << (n - first);
      for (; bits; bits &= bits - 1)
        if (const Index n = first + __builtin_ctzll(bits); ranks_[n] > least || ties-- > 0)
          chosen[count++] = n;
    }
    std::fill(chosen + count, chosen + budget, -1);
    std::fill_n(ranks_ + span_.begin, span_.size(), kUnseen);
    span_ = {0, 0};
  }

private:
  /// Integers in the order of the scores, with room at both ends.
  using Rank = IntOf<T>;
  static constexpr Rank kUnseen = std::numeric_limits<Rank>::min();
  static constexpr Rank kForced = std::numeric_limits<Rank>::max();

  /// NaN ranks with infinity, so that it shows in attention's result. Both zeros rank alike.
  static IntVec<T> ranksOf(Vec<T> scores) {
    const IntVec<T> bits = bitCast<IntVec<T>>(scores < kInfinity<T> ? scores : splat(kInfinity<T>));
    return bits < 0 ? -(bits & kForced) : bits;
  }
  static T scoreOf(Rank rank) { return rank < 0 ? -bitCast<T>(Rank(-rank)) : bitCast<T>(rank); }

  /// Ranks the blocks that compete, clears the scores, and returns the least and greatest rank.
  std::pair<Rank, Rank> rankScores() const {
    IntVec<T> low = splat(kForced), high = splat(kUnseen);
    for (Index n = span_.begin, end = span_.end; n < end; n += kLanes<T>) {
      const IntVec<T> ranks = ranksOf(load(scores_ + n)), states = load(ranks_ + n);
      const IntVec<T> competes = states == 0;
      low = competes & (ranks < low) ? ranks : low, high = competes & (ranks > high) ? ranks : high;
      store(ranks_ + n, competes ? ranks : states);
      store(scores_ + n, Vec<T>{});
    }
    return {~largestLane<Rank>(~low), largestLane<Rank>(high)};
  }

  Index countFrom(Rank least) const {
    IntVec<T> counts = {};
    for (Index n = span_.begin; n < span_.end; n += kLanes<T>)
      counts -= load(ranks_ + n) > least - 1;
    return sumLanes<Rank>(counts);
  }

  /// The least rank in [low, high) that is chosen, or any that parts the chosen from the others.
  Rank threshold(Rank low, Rank high, Index budget) const {
    if (countFrom(low) <= budget)
      return low;
    // Halving the scores is quicker, as most ranks lie near zero. Halving the ranks always ends.
    for (int pass = 0; low + 1 < high; ++pass) {
      const Rank ofMean = ranksOf(splat(scoreOf(low) / 2 + scoreOf(high) / 2))[0];
      const Rank middle = pass < 24 ? Rank(clamped(ofMean, low + 1, high - 1))
                                    : (low >> 1) + (high >> 1) + (low & high & 1);
      const Index count = countFrom(middle);
      if (count == budget)
        return middle;
      (count > budget ? low : high) = middle;
    }
    return low;
  }

  const Buffer<T> scores_;
  const Buffer<Rank> ranks_; // until the choice, 0 for any block that is seen and not forced
  Range span_ = {0, 0};      // of whole vectors; all other blocks are unseen
};

} // namespace
} // namespace popsparse_py::cpu
