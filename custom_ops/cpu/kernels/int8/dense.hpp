// int8 layers that store every block, on many rows. Outputs lie in the lanes and inputs are
// broadcast from where they were quantized, so only the weights are transposed, and layers that
// share an input share its integers.
#pragma once

#include "row_chunks.hpp"
#include "scaling.hpp"

namespace popsparse_py::cpu {
namespace {

using DenseIntTile = TileShape<6, kRegisters == 16 ? 2 : 4>;
constexpr Index kPanelOutputs = DenseIntTile::kWidth<float>;

inline bool suitsDense(const Int8Layer &layer, Index rows) {
  constexpr Index fewestRows = 32, mostPanelBytes = 512 << 10;
  const Layout &layout = *layer.layout;
  const SparseRows sparse(layout, 0);
  return rows >= fewestRows && layout.cols > 0 && layout.blockHeight % kLanes<float> == 0 &&
         layout.blockWidth % kVectorWeights == 0 &&
         sparse.blockCount() == ceilDiv(layout.rows, layout.blockHeight) * sparse.gridCols() &&
         panelWords<IntWord>(sparse) * kPanelOutputs * Index(sizeof(IntWord)) <= mostPanelBytes;
}

/// Whether two layers with as many inputs quantize them alike.
inline bool quantizeAlike(const Int8Layer &first, const Int8Layer &second) {
  return first.rotation == second.rotation && first.layout->blockWidth == second.layout->blockWidth;
}

struct QuantizedRows {
  QuantizedRows(const Int8Layer &layer, const Tensor &input, int threads)
      : count(input.size[2]), depth(panelWords<IntWord>(SparseRows(*layer.layout, 0))),
        stride(paddedStride<IntWord>(depth)), words(count * stride), scales(count) {
    constexpr Index rowsPerTask = 16;
    const SparseRows sparse(*layer.layout, 0);
    parallelFor(ceilDiv(count, rowsPerTask), threads, [&](Index task) {
      const RowQuantizer quantizer(sparse, input, layer.rotation);
      const Range own = piece(task, rowsPerTask, count);
      for (Index row = own.begin; row < own.end; ++row)
        scales[row] = quantizer.run(row, words + row * stride);
    });
  }

  const Index count, depth, stride;
  const Buffer<IntWord> words;
  const Buffer<float> scales;
};

/// The weights of `kPanelOutputs` outputs, which may be those of several layers.
class WeightPanel {
public:
  explicit WeightPanel(const QuantizedRows &inputs)
      : inputs_(inputs), words_(inputs.depth * kPanelOutputs) {}

  /// Fills `slots` from the layer's outputs that start at `first`. Any past its last give zero.
  void pack(Range slots, const Int8Layer &layer, Index first) {
    const Index count = clamped(layer.layout->rows - first, 0, slots.size());
    cpu::pack(matrixOf(layer.scale, 0, 0).at(0, first), 1, count, scales_ + slots.begin, 0,
              slots.size());
    cpu::pack(matrixOf(layer.bias, 0, 0).at(0, first), 1, layer.bias.data ? count : 0,
              biases_ + slots.begin, 0, slots.size());
    for (Index n = 0; n < slots.size(); n += kLanes<float>)
      packVector(slots.begin + n, layer, n < count ? first + n : 0);
  }

  /// Calls `write(rows, results)` for a few rows at a time, with `kPanelOutputs` floats for each.
  template <class Write> void multiply(const Write &write) const {
    alignas(64) float results[DenseIntTile::kRows * kPanelOutputs];
    for (Index row = 0, height; row < inputs_.count; row += height) {
      height = firstTileRows<DenseIntTile>(inputs_.count - row);
      multiplyTile({row, row + height}, results);
      write(Range{row, row + height}, results);
    }
  }

private:
  using Sum = SumOf<IntWord>;

  void packVector(Index slot, const Int8Layer &layer, Index output) {
    constexpr Index lanes = kLanes<Sum>;
    const Index height = layer.layout->blockHeight, width = layer.layout->blockWidth;
    const Index blocks = ceilDiv(layer.layout->cols, width);
    const std::int8_t *from = static_cast<const std::int8_t *>(layer.weight.data) +
                              (output / height * blocks * height + output % height) * width;
    IntWord *to = words_ + slot;
    Words offsets[4] = {}; // several, to hide the latency
    for (Index block = 0; block < blocks; ++block, from += height * width)
      for (Index col = 0; col < width; col += kVectorWeights) {
        Words square[lanes];
        POPSPARSE_UNROLL
        for (int n = 0; n < lanes; ++n)
          square[n] = loadWeights(from + n * width + col);
        transpose<Sum>(square);
        POPSPARSE_UNROLL
        for (int n = 0; n < lanes; ++n, to += kPanelOutputs)
          store(to, square[n]), offsets[n % 4] = addOffsets(offsets[n % 4], square[n]);
      }
    store(starts_ + slot, -(offsets[0] + offsets[1] + offsets[2] + offsets[3]));
  }

  __attribute__((noinline)) void multiplyTile(Range rows, float *results) const {
    withConstant<DenseIntTile::kRows>(rows.size(), [&](auto height) __attribute__((always_inline)) {
      multiplyTile<decltype(height)::value>(rows.begin, results);
    });
  }

  template <int Rows> POPSPARSE_INLINE void multiplyTile(Index first, float *results) const {
    constexpr int vectors = DenseIntTile::kVectors, lanes = kLanes<Sum>;
    Words sums[Rows][vectors];
    POPSPARSE_UNROLL
    for (int n = 0; n < Rows * vectors; ++n)
      sums[n / vectors][n % vectors] = load(starts_ + n % vectors * lanes);
    const Index stride = inputs_.stride;
    const IntWord *input = inputs_.words + first * stride, *weights = words_;
#pragma GCC unroll 2
    for (const IntWord *const end = input + inputs_.depth; input != end; ++input) {
      Words own[vectors];
      POPSPARSE_UNROLL
      for (int v = 0; v < vectors; ++v, weights += lanes)
        own[v] = load(weights);
      POPSPARSE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words repeated = splat(bitCast<Sum>(input[r * stride]));
        POPSPARSE_UNROLL
        for (int v = 0; v < vectors; ++v)
          sums[r][v] = addDots(sums[r][v], own[v], repeated);
      }
    }
    POPSPARSE_UNROLL
    for (int n = 0; n < Rows * vectors; ++n) {
      const int r = n / vectors, slot = n % vectors * lanes;
      const auto sum = __builtin_convertvector(IntVec<float>(sums[r][n % vectors]), Vec<float>);
      store(results + n * lanes,
            rescale(sum, load(scales_ + slot), inputs_.scales[first + r], load(biases_ + slot)));
    }
  }

  const QuantizedRows &inputs_;
  const Buffer<IntWord> words_; // [word of the input][output]
  alignas(64) float scales_[kPanelOutputs], biases_[kPanelOutputs];
  alignas(64) Sum starts_[kPanelOutputs]; // minus what the inputs' offset will add
};

inline void denseLinear(const Int8Layer &layer, const QuantizedRows &inputs, const Tensor &out,
                        int threads) {
  const Index outputs = layer.layout->rows;
  parallelFor(ceilDiv(outputs, kPanelOutputs), threads, [&](Index task) {
    const Range own = piece(task, kPanelOutputs, outputs);
    const Matrix to = matrixOf(out, 0, 0).at(0, own.begin);
    WeightPanel panel(inputs);
    panel.pack({0, kPanelOutputs}, layer, own.begin);
    panel.multiply([&](Range rows, const float *results) {
      unpack(results, kPanelOutputs, rows.size(), own.size(), to.at(rows.begin, 0));
    });
  });
}

inline void denseLinear(const QuantizedLinear &problem, int threads) {
  forEachRowChunk(problem.input.size[2], threads, [&](Range own, int ownThreads) {
    const QuantizedRows inputs(problem, rowsOf(problem.input, own), ownThreads);
    denseLinear(problem, inputs, rowsOf(problem.out, own), ownThreads);
  });
}

} // namespace
} // namespace popsparse_py::cpu
