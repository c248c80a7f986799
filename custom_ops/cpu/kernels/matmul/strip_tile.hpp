// A strip times a panel. The outputs lie in the lanes while the inputs are broadcast, so no result
// is transposed, and a few rows run as fast as many.
#pragma once

#include "strips.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr int kStripVectors = kStripSize / kLanes<float>;
/// Where a strip is one vector, a broadcast for each product would be more than the processor can
/// load. So two rows are broadcast together, against the even and then the odd outputs.
constexpr int kBroadcastRows = kStripVectors == 1 ? 2 : 1;
/// Broadcasts by vectors of weights.
using StripTile = TileShape<kBroadcastRows == 2               ? 8
                            : kRegisters / kStripVectors >= 8 ? 6
                                                              : 2,
                            kBroadcastRows * kStripVectors>;

/// What becomes of a strip's sums. `to` has 16 floats for each row.
struct StripResults {
  const float *scales, *biases, *inputScales;
  float *to;
  Index stride;
};

template <class Sum, int Odd, std::size_t... Lane>
POPSPARSE_INLINE Vec<Sum> doubledLanes(Vec<Sum> x, std::index_sequence<Lane...>) {
  return shuffle<Sum, (Lane / 2 * 2 + Odd)...>(x, x);
}

/// The first or the second row of a pair, from the sums of its even and its odd outputs.
template <class Sum, int Row, std::size_t... Lane>
POPSPARSE_INLINE Vec<Sum> rowOfPair(const Vec<Sum> (&sums)[2], std::index_sequence<Lane...>) {
  return shuffle<Sum, (Lane / 2 * 2 + Row + Lane % 2 * kLanes<Sum>)...>(sums[0], sums[1]);
}

template <class Sum> POPSPARSE_INLINE Vec<Sum> broadcastRows(const void *words) {
  using Bits = std::conditional_t<kBroadcastRows == 2, std::uint64_t, Sum>;
  Bits bits;
  std::memcpy(&bits, words, sizeof bits);
  return bitCast<Vec<Sum>>(splat(bits));
}

/// Takes some `steps` of the sums of `rows`, which need `Height` broadcasts. Later steps add to the
/// results of the first.
template <class Kind, int Height, class W = typename Kind::Word, class Sum = SumOf<W>>
POPSPARSE_INLINE void multiplyStripTile(const typename Strips<Kind>::Strip &strip, Range steps,
                                        const W *panel, Range rows, const StripResults &results) {
  constexpr int lanes = kLanes<Sum>, vectors = StripTile::kVectors;
  [[maybe_unused]] constexpr auto eachLane = std::make_index_sequence<lanes>{};
  constexpr Index lookAhead = 48 * kStripSize; // a model's weights come from L3, at best
  Vec<Sum> sums[Height][vectors] = {};
  const W *weights = strip.weights + steps.begin * kStripSize;
  const std::uint32_t *const places = strip.places;
  panel += rows.begin;
  for (Index k = steps.begin; k < steps.end; ++k, weights += kStripSize) {
    const W *const inputs = panel + places[k];
    __builtin_prefetch(weights + lookAhead);
    Vec<Sum> own[vectors];
    if constexpr (kBroadcastRows == 2) {
      own[0] = doubledLanes<Sum, 0>(load(weights), eachLane);
      own[1] = doubledLanes<Sum, 1>(load(weights), eachLane);
    } else {
      POPSPARSE_UNROLL
      for (int v = 0; v < vectors; ++v)
        own[v] = load(weights + v * lanes);
    }
    POPSPARSE_UNROLL
    for (int n = 0; n < Height; ++n) {
      const Vec<Sum> some = broadcastRows<Sum>(inputs + n * kBroadcastRows);
      POPSPARSE_UNROLL
      for (int v = 0; v < vectors; ++v)
        sums[n][v] = Kind::madd(sums[n][v], own[v], some);
    }
  }

  const bool isFirst = !kIsPlain<W> || steps.begin == 0;
  const StripResults out = results; // a copy, which no store can change
  POPSPARSE_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    const Vec<Sum> start = load(strip.starts + v * lanes);
    const Vec<float> scale = load(out.scales + v * lanes), bias = load(out.biases + v * lanes);
    POPSPARSE_UNROLL
    for (int r = 0; r < Height * kBroadcastRows; ++r) {
      if (kBroadcastRows == 2 && r == 2 * Height - 1 && r == rows.size())
        break;
      Vec<Sum> sum;
      if constexpr (kBroadcastRows == 2)
        sum = r % 2 ? rowOfPair<Sum, 1>(sums[r / 2], eachLane)
                    : rowOfPair<Sum, 0>(sums[r / 2], eachLane);
      else
        sum = sums[r][v];
      float *const to = out.to + (rows.begin + r) * out.stride + v * lanes;
      store(to, Kind::result(start + sum, scale, out.inputScales[rows.begin + r],
                             isFirst ? bias : load(to)));
    }
  }
}

/// The panel is padded with zeros to whole pairs of rows.
template <class Kind, class W = typename Kind::Word>
__attribute__((noinline)) void multiplyStrip(const typename Strips<Kind>::Strip &strip,
                                             const W *panel, Index rows,
                                             const StripResults &results) {
  // Sums of integers are exact, and need no stages.
  const Index stage = kIsPlain<W> ? kLongestSum : greater(1, strip.depth);
  for (Index row = 0; row < rows;) {
    const Index height = firstTileRows<StripTile>(ceilDiv(rows - row, kBroadcastRows));
    const Range own = {row, lesser(row + height * kBroadcastRows, rows)};
    withConstant<StripTile::kRows>(height, [&](auto constant) __attribute__((always_inline)) {
      Index k = 0;
      do
        multiplyStripTile<Kind, decltype(constant)::value>(
            strip, {k, lesser(k + stage, strip.depth)}, panel, own, results);
      while ((k += stage) < strip.depth);
    });
    row = own.end;
  }
}

} // namespace
} // namespace popsparse_py::cpu
