// The shapes of the panel kernels. Queries lie in the vector lanes, so every matrix there is
// [key or dim][query], and softmax needs no sum across lanes. A strip is as many queries as one
// register tile is wide.
#pragma once

#include "../../simd/register_tile.hpp"
#include "../key_list.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> constexpr Index kStrip = DenseTile::kWidth<T>;
template <class T> constexpr Index kPanelStride = paddedStride<T>(kPanelQueries);
constexpr Index kChunkKeys = 192;

/// Calls `f(lane)` for the first lane of each vector of a strip.
template <class T, class F> POPSPARSE_INLINE void forEachVector(const F &f) {
  POPSPARSE_UNROLL
  for (int v = 0; v < DenseTile::kVectors; ++v)
    f(v, v * kLanes<T>);
}

/// The keys of a chunk that one strip attends to, as ranges of positions in the chunk. Each starts
/// at a word of keys.
struct Strip {
  template <class W> static Strip find(const KeyChunk &chunk, Index lane) {
    constexpr Index shortestGap = 4; // computing and masking a shorter one is cheaper
    Strip strip;
    strip.lane = lane;
    const QueryBits own = lowBits(kStrip<W>) << lane;
    for (Index n = 0; n < chunk.count;) {
      while (n < chunk.count && !(chunk.seenBy[n] & own))
        ++n;
      const Index first = n;
      for (const QueryBits *bits = chunk.seenBy + n; n + 8 <= chunk.count; n += 8, bits += 8)
        if (!(own & bits[0] & bits[1] & bits[2] & bits[3] & bits[4] & bits[5] & bits[6] & bits[7]))
          break;
      while (n < chunk.count && chunk.seenBy[n] & own)
        ++n;
      if (first == n)
        break;
      if (strip.count > 0 && first - strip.ranges[strip.count - 1].end < shortestGap)
        strip.ranges[strip.count - 1].end = n;
      else
        strip.ranges[strip.count++] = {first - first % kElementsOf<W>, n};
    }
    return strip;
  }

  const Range *begin() const { return ranges; }
  const Range *end() const { return ranges + count; }

  template <class F> POPSPARSE_INLINE void forEachKey(const F &f) const {
    for (const Range range : *this)
      for (Index n = range.begin; n < range.end; ++n)
        f(n);
  }

  Index lane, count = 0;
  Range ranges[kChunkKeys / 4 + 1];
};

} // namespace
} // namespace popsparse_py::cpu
