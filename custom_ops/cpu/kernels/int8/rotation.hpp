// A signed Hadamard transform of each group of inputs. It spreads an outlier over its group, so one
// scale per row loses less. Every instruction set adds in the same order, and gives the same bits.
#pragma once

#include "../simd/vec.hpp"

namespace popsparse_py::cpu {
namespace {

class Rotation {
public:
  /// `size` is a power of two, at most `kLargestRotation`.
  explicit Rotation(Index size) : size_(size) {
    // These signs keep a constant group from gathering in its first element.
    for (Index n = 0; n < kLargestRotation; ++n) {
      const Index place = n & (size - 1);
      factors_[n] = (__builtin_parity(place & place >> 1 & 0x15) ? -1.f : 1.f) / float(size);
    }
  }

  /// Returns the largest magnitude of the result, or NaN. It can work in place. `count` is a
  /// multiple of `kLargestRotation`.
  template <Index Size = kLargestRotation>
  float apply(const float *x, float *to, Index count) const {
    if constexpr (Size > 1)
      if (size_ < Size)
        return apply<Size / 2>(x, to, count);
    // As integers, magnitudes keep their order, and NaN comes after infinity.
    IntVec<float> largest[2] = {};
    for (Index n = 0; n < count; n += kLargestRotation) {
      Vec<float> some[kVectors];
      POPSPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes<float> % kCacheLine<float> == 0)
          __builtin_prefetch(x + n + v * kLanes<float> + kLookAhead);
        const Vec<float> own = load(x + n + v * kLanes<float>);
        some[v] = Size > 1 ? own * load(factors_ + v * kLanes<float>) : own;
      }
      if constexpr (Size > 1)
        butterflies<1, Size>(some, std::make_index_sequence<kLanes<float>>{});
      POPSPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(to + n + v * kLanes<float>, some[v]);
        largest[v % 2] = larger(bitCast<IntVec<float>>(some[v]) & 0x7fffffff, largest[v % 2]);
      }
    }
    return bitCast<float>(largestLane<std::int32_t>(larger(largest[0], largest[1])));
  }

private:
  static constexpr Index kLookAhead = 1024; // the hardware's prefetch stops at each page
  static constexpr int kVectors = kLargestRotation / kLanes<float>;

  /// Replaces each pair that lies `Distance` apart by its sum and difference, and so on up to
  /// `Size`.
  template <Index Distance, Index Size, std::size_t... Lane>
  static POPSPARSE_INLINE void butterflies(Vec<float> (&x)[kVectors],
                                           [[maybe_unused]] std::index_sequence<Lane...> lanes) {
    constexpr int apart = Distance / kLanes<float>;
    POPSPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<float> own = x[v];
      if constexpr (apart == 0) {
        x[v] = shuffle<float, (Lane ^ Distance)...>(own, own) +
               own * Vec<float>{(Lane & Distance ? -1.f : 1.f)...};
      } else if (!(v & apart)) {
        x[v] = own + x[v + apart];
        x[v + apart] = own - x[v + apart];
      }
    }
    if constexpr (2 * Distance < Size)
      butterflies<2 * Distance, Size>(x, lanes);
  }

  const Index size_;
  float factors_[kLargestRotation];
};

} // namespace
} // namespace popsparse_py::cpu
