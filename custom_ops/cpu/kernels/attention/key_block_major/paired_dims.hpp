// Scores against keys that fill at most one vector. Each key takes two lanes, one for the even and
// one for the odd places of the head dimension. That halves the broadcasts, which limit so narrow a
// product, and the multiply-adds too if the keys would fill only half a vector.
#pragma once

#include "../../common/matrix.hpp"
#include "../../simd/register_tile.hpp"

namespace popsparse_py::cpu {
namespace {

class PairedKeys {
public:
  static constexpr Index kMost = kLanes<float>;

  explicit PairedKeys(Index dim) : pairs_(ceilDiv(dim, 2)), columns_(pairs_ * 2 * kMost) {}

  /// How many rows `pack` reads for so many keys.
  static Index padded(Index count) { return roundUp(count, kMost / 2); }

  /// From [padded(count)][stride], with zeros after the head dimension, to a whole vector.
  void pack(const float *keys, Index count, Index stride) {
    width_ = 2 * padded(count);
    constexpr Index side = kLanes<double>; // a pair moves as one double would
    for (Index key = 0; key < padded(count); key += side)
      for (Index pair = 0; pair < pairs_; pair += side) {
        Vec<double> square[side];
        for (Index n = 0; n < side; ++n)
          square[n] = bitCast<Vec<double>>(load(keys + (key + n) * stride + 2 * pair));
        transpose<double>(square);
        for (Index n = 0; n < lesser(side, pairs_ - pair); ++n)
          store(columns_ + (pair + n) * width_ + 2 * key, bitCast<Vec<float>>(square[n]));
      }
  }

  /// out[m][key] = rows[m] . keys[key], with room for two vectors in a row of `out`. It calls
  /// `before(rows)` as `multiplyListed` does.
  template <class Before>
  void dot(const float *const *rows, Index count, float *const *out, const Before &before) const {
    if (width_ == kMost)
      multiply<NarrowTile>(rows, count, out, before);
    else
      multiply<TileShape<DenseTile::kRows, 2>>(rows, count, out, before);
  }

private:
  /// A left operand that repeats two neighbouring elements across a vector.
  struct Pairs {
    const float *const *rows;
    POPSPARSE_INLINE Vec<float> operator()(Index row, Index pair) const {
      std::int64_t both;
      std::memcpy(&both, rows[row] + 2 * pair, sizeof both);
      return bitCast<Vec<float>>(splat(both));
    }
  };

  template <class Shape, class Before>
  __attribute__((noinline)) void multiply(const float *const *rows, Index count, float *const *out,
                                          Before before) const {
    constexpr Index width = Shape::template kWidth<float>;
    for (Index done = 0; done < count; done += Shape::kRows) {
      const Index height = lesser(count - done, Shape::kRows);
      before(Range{done, done + height});
      withConstant<Shape::kRows>(height, [&](auto constant) __attribute__((always_inline)) {
        multiplyTile<decltype(constant)::value, Shape::kVectors, float>(
            Pairs{rows + done}, StridedRows<float>{columns_, width}, pairs_,
            ListedRows<float, float>{out + done}, false);
      });
    }
    for (Index m = 0; m < count; ++m) {
      const Vec<float> low = load(out[m]), high = load(out[m] + width - kMost);
      store(out[m], everySecond<float, 0>(low, high) + everySecond<float, 1>(low, high));
    }
  }

  const Index pairs_;
  const Buffer<float> columns_; // [pair][key][2]
  Index width_ = 0;             // of a row of `columns_`
};

} // namespace
} // namespace popsparse_py::cpu
