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

  /// In place. `count` is a multiple of `kLargestRotation`.
  template <Index Size = kLargestRotation> void apply(float *x, Index count) const {
    if constexpr (Size > 1) {
      if (size_ < Size)
        return apply<Size / 2>(x, count);
      for (; count > 0; count -= kLargestRotation, x += kLargestRotation) {
        Vec<float> some[kVectors];
        POPSPARSE_UNROLL
        for (int v = 0; v < kVectors; ++v)
          some[v] = load(x + v * kLanes<float>) * load(factors_ + v * kLanes<float>);
        butterflies<1, Size>(some, std::make_index_sequence<kLanes<float>>{});
        POPSPARSE_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store(x + v * kLanes<float>, some[v]);
      }
    }
  }

private:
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
