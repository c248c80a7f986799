// A linear layer by strips of 16 outputs, which lie in the lanes while the inputs are broadcast.
// So no row is padded and no result transposed, and a few rows run as fast as many.
//
// A `Kind` says how weights and inputs become words, and what becomes of the sums:
//   suits(layout)
//   packWeights(sparse, weight, band, starts, to)      [depth][16], and each sum's first value
//   packInputs(sparse, problem, rows, panel, scales)   [panelWords][16], and each row's scale
//   madd(sum, weights, input)
//   result(sum, scale, inputScale, bias)
#pragma once

#include "spmm_packed.hpp"

namespace popsparse_py::cpu {
namespace {

/// The outputs of a strip, and the input rows of a panel: a cache line of words.
constexpr Index kStripSize = 16;
constexpr int kStripVectors = kStripSize / kLanes<float>;
/// Input rows by vectors of outputs.
using StripTile = TileShape<kStripVectors == 1                ? 16
                            : kRegisters / kStripVectors >= 8 ? 6
                                                              : 2,
                            kStripVectors>;

/// Packed weights. A strip holds the first value of each sum, `depth` x 16 words, and then where
/// the inputs of each of those `depth` steps lie in a panel.
template <class Kind> class Strips {
public:
  using W = typename Kind::Word;
  using Sum = SumOf<W>;

  struct Strip {
    Sum *starts;
    W *weights;
    std::uint32_t *places;
    Index depth;
  };

  explicit Strips(const Layout &layout)
      : sparse(layout, 0), count(ceilDiv(layout.rows, kStripSize)), offsets_(layout.rowOffsets),
        perBlock_(layout.blockHeight / kStripSize), blockWords_(wordsFor<W>(layout.blockWidth)) {}

  static bool suits(const Layout &layout) {
    return Kind::suits(layout) && panelWords<W>(SparseRows(layout, 0)) * kStripSize <= UINT32_MAX;
  }

  const SparseRows sparse;
  const Index count;

  /// The steps of all strips before strip n.
  Index depthBefore(Index n) const {
    const Index blockRow = n / perBlock_, inside = n % perBlock_;
    const Index own = inside ? inside * (offsets_[blockRow + 1] - offsets_[blockRow]) : 0;
    return (offsets_[blockRow] * perBlock_ + own) * blockWords_;
  }

  /// In words. Each strip starts at a cache line, which costs at most one more of them.
  Index start(Index n) const {
    return roundUp(depthBefore(n) * (kStripSize + 1), kStripSize) + 2 * kStripSize * n;
  }

  /// Strip n, which lies at `words`.
  Strip at(Index n, W *words) const {
    const Index depth = blocks(n).size() * blockWords_;
    return {reinterpret_cast<Sum *>(words), words + kStripSize,
            reinterpret_cast<std::uint32_t *>(words + kStripSize * (1 + depth)), depth};
  }

  void pack(const Tensor &weight, Range strips, W *to) const {
    for (Index n = strips.begin, first = start(n); n < strips.end; ++n) {
      const Strip strip = at(n, to + (start(n) - first));
      const Band band = {n * kStripSize, kStripSize, n % perBlock_ * kStripSize, blocks(n)};
      Kind::packWeights(sparse, weight, band, strip.starts, strip.weights);
      sparse.listColumns(band.blocks, blockWords_, strip.places);
      for (Index k = 0; k < strip.depth; ++k)
        strip.places[k] *= kStripSize;
    }
  }

private:
  Range blocks(Index n) const { return {offsets_[n / perBlock_], offsets_[n / perBlock_ + 1]}; }

  const std::int32_t *const offsets_;
  const Index perBlock_, blockWords_;
};

template <class Kind> class StripProduct {
public:
  /// Without prepared weights, `weight` is packed as it is used.
  explicit StripProduct(const PreparedLinear &problem, const Tensor &weight = {})
      : problem_(problem), weight_(weight), strips_(*problem.layout), rows_(problem.input.size[2]),
        panelSize_(panelWords<W>(strips_.sparse) * kStripSize),
        runs_(ceilDiv(strips_.count, kRun)) {}

  /// A thread packs a group of panels, and then takes one run of strips after another for it. When
  /// no group is left, it joins another thread's. So all is done in one parallel region, whose work
  /// balances itself however many of the `threads` turn up.
  void run(int threads) const {
    // In multiply-adds of vectors, for one row.
    const Index product = (strips_.depthBefore(strips_.count) + 8 * strips_.count) * kStripVectors;
    const Index packing = 12 * strips_.sparse.paddedCols() / kLanes<float>;
    threads = int(clamped(Index(double(product) * rows_ / kWorkOfThread), 1, threads));
    const Index panels = ceilDiv(rows_, kStripSize);
    const Index most = clamped(kGroupBytes / greater(1, panelSize_ * sizeof(W)), 1, 8);
    const Index step =
        kStripSize * ceilDiv(panels, lesser(panels, roundUp(ceilDiv(panels, most), threads)));
    const Index groups = ceilDiv(rows_, step);
    const Index runsAtOnce =
        clamped(kWorkOfThread / 2 * runs_ / greater(1, product * lesser(step, rows_)), 1, runs_);

    const Buffer<Counter> nextRun(groups);
    zero<Counter>(nextRun, groups);
    Counter nextGroup = {};
    parallelFor(threads, threads, [&](Index thread) {
      for (Index group; (group = nextGroup.take(1)) < groups;)
        runGroup(piece(group, step, rows_), nextRun[group], runsAtOnce);
      const Index recent = lesser(groups, threads);
      for (Index n = 0; n < recent; ++n) {
        const Index group = groups - 1 - (thread + n) % recent, taken = nextRun[group].peek();
        if (taken == 0 || product / runs_ * (runs_ - taken) > packing)
          runGroup(piece(group, step, rows_), nextRun[group], runsAtOnce);
      }
    });
  }

private:
  using W = typename Kind::Word;
  using Sum = SumOf<W>;
  using Strip = typename Strips<Kind>::Strip;

  static constexpr Index kRun = 4;                // strips whose results leave together
  static constexpr Index kGroupBytes = 192 << 10; // panels that should stay in L2
  static constexpr Index kWorkOfThread = 16384;   // multiply-adds that repay waking one

  struct alignas(64) Counter {
    Index value;
    Index take(Index count) { return __atomic_fetch_add(&value, count, __ATOMIC_RELAXED); }
    Index peek() const { return __atomic_load_n(&value, __ATOMIC_RELAXED); }
  };

  void runGroup(Range rows, Counter &nextRun, Index runsAtOnce) const {
    const Index count = ceilDiv(rows.size(), kStripSize);
    const Buffer<W> panels(count * panelSize_);
    const Buffer<float> scales(rows.size());
    for (Index n = 0; n < count; ++n) {
      const Range own = piece(n, kStripSize, rows.size());
      Kind::packInputs(strips_.sparse, problem_, {rows.begin + own.begin, rows.begin + own.end},
                       panels + n * panelSize_, scales + own.begin);
    }
    for (Index first; (first = nextRun.take(runsAtOnce)) < runs_;)
      for (Index n = first; n < lesser(first + runsAtOnce, runs_); ++n)
        multiplyRun(piece(n, kRun, strips_.count), rows, panels, scales);
  }

  void multiplyRun(Range run, Range rows, const W *panels, const float *inputScales) const {
    const Index first = strips_.start(run.begin), width = run.size() * kStripSize;
    const Buffer<W> packed(problem_.weights ? 0 : strips_.start(run.end) - first);
    W *words = packed;
    if (problem_.weights)
      words = static_cast<W *>(const_cast<void *>(problem_.weights)) + first;
    else
      strips_.pack(weight_, run, words);
    Strip strips[kRun];
    for (Index n = 0; n < run.size(); ++n)
      strips[n] = strips_.at(run.begin + n, words + (strips_.start(run.begin + n) - first));

    const Range outputs = {run.begin * kStripSize,
                           lesser(run.end * kStripSize, strips_.sparse.rows)};
    alignas(64) float scales[kRun * kStripSize] = {}, biases[kRun * kStripSize] = {};
    if (problem_.scale.data)
      pack<float>(matrixOf(problem_.scale, 0, 0).at(0, outputs.begin), 1, outputs.size(), scales,
                  0);
    if (problem_.bias.data)
      pack<float>(matrixOf(problem_.bias, 0, 0).at(0, outputs.begin), 1, outputs.size(), biases, 0);

    alignas(64) Sum sums[kStripSize * kRun * kStripSize];
    alignas(64) float results[kStripSize * kRun * kStripSize];
    for (Index row = 0; row < rows.size(); row += kStripSize, panels += panelSize_) {
      const Index count = lesser(kStripSize, rows.size() - row);
      for (Index n = 0; n < run.size(); ++n)
        multiplyStrip(strips[n], panels, count, sums + n * kStripSize, width);
      for (Index r = 0; r < count; ++r)
        for (Index n = 0; n < width; n += kLanes<float>)
          store(results + r * width + n, Kind::result(load(sums + r * width + n), load(scales + n),
                                                      inputScales[row + r], load(biases + n)));
      if (problem_.activation)
        problem_.activation(results, count * width);
      unpack<float>(results, width, count, outputs.size(),
                    matrixOf(problem_.out, 0, 0).at(rows.begin + row, outputs.begin));
    }
  }

  __attribute__((noinline)) static void multiplyStrip(const Strip &strip, const W *panel,
                                                      Index rows, Sum *sums, Index stride) {
    // Sums of integers are exact, and need no stages.
    const Index stage = kIsPlain<W> ? kLongestSum : greater(1, strip.depth);
    while (rows > 0) {
      const Index height = firstTileRows<StripTile>(rows);
      withConstant<StripTile::kRows>(height, [&](auto constant) __attribute__((always_inline)) {
        Index k = 0;
        do
          multiplyTile<decltype(constant)::value>(strip, {k, lesser(k + stage, strip.depth)}, panel,
                                                  sums, stride);
        while ((k += stage) < strip.depth);
      });
      panel += height, sums += height * stride, rows -= height;
    }
  }

  template <int Rows>
  static POPSPARSE_INLINE void multiplyTile(const Strip &strip, Range steps, const W *panel,
                                            Sum *to, Index stride) {
    constexpr int lanes = kLanes<Sum>;
    Vec<Sum> sums[Rows][kStripVectors] = {};
    const W *weights = strip.weights + steps.begin * kStripSize;
    const std::uint32_t *const places = strip.places;
#pragma GCC unroll 2
    for (Index k = steps.begin; k < steps.end; ++k, weights += kStripSize) {
      const W *const inputs = panel + places[k];
      Vec<Sum> own[kStripVectors];
      POPSPARSE_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        own[v] = load(weights + v * lanes);
      POPSPARSE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        POPSPARSE_UNROLL
        for (int v = 0; v < kStripVectors; ++v)
          sums[r][v] = Kind::madd(sums[r][v], own[v], inputs[r]);
      }
    }
    const Sum *const before = steps.begin ? to : strip.starts;
    const Index beforeStride = steps.begin ? stride : 0;
    POPSPARSE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      POPSPARSE_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        store(to + r * stride + v * lanes,
              load(before + r * beforeStride + v * lanes) + sums[r][v]);
    }
  }

  const PreparedLinear problem_;
  const Tensor weight_;
  const Strips<Kind> strips_;
  const Index rows_, panelSize_, runs_;
};

template <class Kind> Index preparedBytes(const Layout &layout) {
  if (!Strips<Kind>::suits(layout))
    return 0;
  const Strips<Kind> strips(layout);
  return strips.start(strips.count) * sizeof(typename Kind::Word);
}

template <class Kind> void prepareStrips(const Layout &layout, const Tensor &weight, void *to) {
  const Strips<Kind> strips(layout);
  strips.pack(weight, {0, strips.count}, static_cast<typename Kind::Word *>(to));
}

template <class Kind> void preparedLinear(const PreparedLinear &problem, int threads) {
  StripProduct<Kind>(problem).run(threads);
}

template <class Kind>
constexpr PreparedKernels kPreparedKernels = {preparedBytes<Kind>, prepareStrips<Kind>,
                                              preparedLinear<Kind>};

} // namespace
} // namespace popsparse_py::cpu
