// The keys or the values of a chunk, in the two products that the panel kernels make with them.
#pragma once

#include "../chunk_rows.hpp"
#include "strip.hpp"

namespace popsparse_py::cpu {
namespace {

/// out[key][query] = rows[key] . columns[query], for a run of the chunk's keys and a strip.
template <class W>
void dotKeys(Range run, Scalars<W> rows, Index words, const W *columns, Index lane, SumOf<W> *out) {
  for (Index k = 0; k == 0 || k < words; k += kLongestSum)
    multiplyRows<DenseTile>(run.size(), Scalars<W>{rows.data + k, rows.rowStride, 1},
                            StridedRows<W>{columns + k * kPanelStride<W> + lane, kPanelStride<W>},
                            lesser(kLongestSum, words - k),
                            out + run.begin * kPanelStride<W> + lane, kPanelStride<W>, k > 0);
}

template <class T> class ChunkOperand {
public:
  ChunkOperand(const Matrix &source, Index dim) : dim_(dim), rows_(source, dim, dim, kChunkKeys) {}

  void start(const KeyChunk &chunk) { rows_.start(chunk); }

  /// out[key][query] = rows[key] . columns[query], for the strip's keys.
  void dot(const Strip &strip, const T *columns, T *out) {
    for (const Range range : strip)
      rows_.forEachRun(range, [&](Range run) {
        dotKeys<T>(run, {rows_(run.begin), rows_.stride(), 1}, dim_, columns, strip.lane, out);
      });
  }

  /// out[d][query] += the sum of rows[key][d] * weights[key][query] over the strip's keys.
  void addWeighted(const Strip &strip, const T *weights, T *out) {
    for (const Range range : strip)
      rows_.forEachRun(range, [&](Range run) {
        multiplyRows<DenseTile>(
            dim_, Scalars<T>{rows_(run.begin), 1, rows_.stride()},
            StridedRows<T>{weights + run.begin * kPanelStride<T> + strip.lane, kPanelStride<T>},
            run.size(), out + strip.lane, kPanelStride<T>, true);
      });
  }

private:
  const Index dim_;
  ChunkRows<T> rows_;
};

/// `dot` needs pairs along the head dimension, and `addWeighted` pairs of keys. Each is made on
/// first use.
template <> class ChunkOperand<Pair> {
public:
  ChunkOperand(const Matrix &source, Index dim)
      : source_(source), dim_(dim), alongStride_(paddedStride<Pair>(wordsFor<Pair>(dim))),
        acrossStride_(paddedStride<Pair>(dim)), along_(kChunkKeys * alongStride_),
        across_(kChunkKeys / 2 * acrossStride_), weights_(kChunkKeys / 2 * kStrip<Pair>) {}

  void start(const KeyChunk &chunk) { chunk_ = chunk, hasAlong_ = hasAcross_ = false; }

  void dot(const Strip &strip, const Pair *columns, float *out) {
    packAlong();
    for (const Range range : strip)
      dotKeys<Pair>(range, {along_ + range.begin * alongStride_, alongStride_, 1},
                    wordsFor<Pair>(dim_), columns, strip.lane, out);
  }

  void addWeighted(const Strip &strip, const float *weights, float *out) {
    constexpr Index stride = kPanelStride<float>;
    packAcross();
    for (const Range range : strip) {
      const Index words = wordsFor<Pair>(range.size());
      const float *even = weights + range.begin * stride + strip.lane;
      static constexpr float none[kStrip<float>] = {};
      for (Index word = 0; word < words; ++word, even += 2 * stride) {
        const float *const odd = 2 * word + 1 < range.size() ? even + stride : none;
        forEachVector<float>([&](int, Index lane) {
          storeWords(weights_ + word * kStrip<Pair> + lane, pairsAcross(even + lane, odd + lane));
        });
      }
      multiplyRows<DenseTile>(
          dim_, Scalars<Pair>{across_ + range.begin / 2 * acrossStride_, 1, acrossStride_},
          StridedRows<Pair>{weights_, kStrip<Pair>}, words, out + strip.lane, stride, true);
    }
  }

private:
  void packAlong() {
    if (!std::exchange(hasAlong_, true))
      chunk_.forEachRun({0, chunk_.count}, [&](Range run) {
        packLeft(source_.at(chunk_.keys[run.begin], 0), run.size(), dim_,
                 along_ + run.begin * alongStride_, alongStride_);
      });
  }

  void packAcross() {
    if (std::exchange(hasAcross_, true))
      return;
    Matrix rows = source_.at(chunk_.keys[0], 0);
    if (chunk_.keys[chunk_.count - 1] - chunk_.keys[0] >= chunk_.count) {
      packAlong(); // which brings them together
      rows = {along_, DType::BFloat16, 0, 2 * alongStride_, 1};
    }
    packRight(rows, chunk_.count, dim_, &across_[0], acrossStride_);
  }

  const Matrix source_;
  const Index dim_, alongStride_, acrossStride_;
  const Buffer<Pair> along_, across_, weights_;
  KeyChunk chunk_ = {};
  bool hasAlong_ = false, hasAcross_ = false;
};

} // namespace
} // namespace popsparse_py::cpu
