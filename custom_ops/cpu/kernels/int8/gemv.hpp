// The int8 layer on a few rows, as in decoding. A block is read where it lies, as one flat run,
// against inputs that repeat for each of its rows. Lanes are added up at the end of a band.
#pragma once

#include "scaling.hpp"

namespace popsparse_py::cpu {
namespace {

class ThinInt8Product {
public:
  static bool suits(const SparseRows &sparse, Index rows) {
    const Index width = sparse.width;
    return rows <= kLanes<IntWord> / 2 && width >= 4 && (width & (width - 1)) == 0 &&
           sparse.height * width % kVectorWeights == 0;
  }

  ThinInt8Product(const SparseRows &sparse, const QuantizedLinear &problem,
                  const OutputScaling &scaling)
      : sparse_(sparse), scaling_(scaling), rows_(problem.input.size[2]),
        weights_(static_cast<const std::int8_t *>(problem.weight.data)),
        out_(matrixOf(problem.out, 0, 0)), blockWords_(wordsFor<IntWord>(sparse.width)),
        period_(greater(blockWords_, kLanes<IntWord>)),
        inputs_(rows_ * sparse.gridCols() * period_) {
    const RowQuantizer quantizer(sparse, problem.input, problem.rotation);
    const Index blocks = sparse.gridCols();
    const Buffer<IntWord> once(period_ > blockWords_ ? blocks * blockWords_ + kLanes<IntWord> : 0);
    for (Index row = 0; row < rows_; ++row) {
      IntWord *const own = inputs_ + row * blocks * period_;
      inputScales_[row] = quantizer.run(row, period_ > blockWords_ ? once : own);
      if (period_ > blockWords_)
        repeat(once, blocks, own, std::make_index_sequence<kLanes<IntWord>>{});
    }
  }

  void run(Range bands) const {
    if (bands.size() == 0)
      return;
    const Range outputs = sparse_.rowsOf(bands);
    const Index stride = outputs.size() + kLanes<float>;
    const Buffer<Sum> sums(lesser(sparse_.height, SparseRows::kBandRows) * blockWords_ +
                           2 * kLanes<Sum>);
    const Buffer<float> results(rows_ * stride);
    for (Index n = bands.begin; n < bands.end; ++n) {
      const Band band = sparse_.band(n, true);
      const Index inside = clamped(sparse_.rows - band.row, 0, band.rows);
      for (Index row = 0; row < rows_ && inside > 0; ++row) {
        multiply(band, inputs_ + row * sparse_.gridCols() * period_, sums);
        addUpRows(sums, band.rows);
        float *const to = results + row * stride + band.row - outputs.begin;
        const float *const scales = scaling_.scales + band.row;
        const float *const biases = scaling_.biases + band.row;
        const float inputScale = inputScales_[row];
        for (Index r = 0; r < inside; ++r)
          to[r] = rescale(float(std::int32_t(sums[r])), scales[r], inputScale, biases[r]);
      }
    }
    unpack<float>(results, stride, rows_, outputs.size(), out_.at(0, outputs.begin));
  }

private:
  using Sum = SumOf<IntWord>;
  static constexpr int kVectorsAtOnce = kInputOffset && kRegisters == 16 ? 4 : 8;

  /// Fills a vector with each block column's words.
  template <Index Count = 1, std::size_t... Lane>
  void repeat(const IntWord *from, Index blocks, IntWord *to,
              [[maybe_unused]] std::index_sequence<Lane...> lanes) const {
    if constexpr (2 * Count < kLanes<IntWord>)
      if (Count < blockWords_)
        return repeat<2 * Count>(from, blocks, to, lanes);
    for (Index block = 0; block < blocks; ++block, from += Count, to += kLanes<IntWord>)
      store(to, shuffle<Sum, Lane % Count...>(load(from), load(from)));
  }

  /// Leaves a sum for each word of the band's part of a block.
  void multiply(const Band &band, const IntWord *inputs, Sum *sums) const {
    const Index vectors = band.rows * sparse_.width / kVectorWeights;
    for (Index first = 0; first < vectors; first += kVectorsAtOnce)
      withConstant<kVectorsAtOnce>(vectors - first, [&](auto count) {
        multiply<decltype(count)::value>(band, inputs, first, sums + first * kLanes<Sum>);
      });
  }

  template <int Vectors>
  void multiply(const Band &band, const IntWord *inputs, Index first, Sum *to) const {
    const Index blockSize = sparse_.height * sparse_.width, period = period_;
    // The next block row is fetched in the order of memory, a share for each pass over this one.
    const std::int8_t *ahead =
        weights_ + band.blocks.end * blockSize +
        (band.rowInBlock * sparse_.width + first * kVectorWeights) * band.blocks.size();
    Words sums[Vectors] = {}, offsets[Vectors] = {};
    for (Index block = band.blocks.begin; block < band.blocks.end; ++block) {
      const std::int8_t *const weights =
          weights_ + block * blockSize + band.rowInBlock * sparse_.width + first * kVectorWeights;
      const IntWord *const own = inputs + sparse_.blockColumn(block) * period;
      POPSPARSE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (v * kVectorWeights % 64 == 0)
          __builtin_prefetch(ahead + v * kVectorWeights);
        const Words some = loadWeights(weights + v * kVectorWeights);
        sums[v] = addDots(sums[v], some, load(own + ((first + v) * kLanes<Sum> & (period - 1))));
        offsets[v] = addOffsets(offsets[v], some);
      }
      ahead += Vectors * kVectorWeights;
    }
    POPSPARSE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(to + v * kLanes<Sum>, sums[v] - offsets[v]);
  }

  /// In place, by halves.
  void addUpRows(Sum *sums, Index rows) const {
    for (Index words = blockWords_ / 2; words > 0; words /= 2)
      for (Index n = 0; n < rows * words; n += kLanes<Sum>) {
        const Words low = load(sums + 2 * n), high = load(sums + 2 * n + kLanes<Sum>);
        store(sums + n, everySecond<Sum, 0>(low, high) + everySecond<Sum, 1>(low, high));
      }
  }

  const SparseRows &sparse_;
  const OutputScaling &scaling_;
  const Index rows_;
  const std::int8_t *const weights_;
  const Matrix out_;
  const Index blockWords_, period_;
  const Buffer<IntWord> inputs_; // [row][block column][period_]
  float inputScales_[kLanes<IntWord> / 2];
};

} // namespace
} // namespace popsparse_py::cpu
