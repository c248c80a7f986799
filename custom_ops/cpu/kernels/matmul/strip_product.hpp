// A linear layer by strips: shares the work among threads, and writes the results.
#pragma once

#include "strip_tile.hpp"

namespace popsparse_py::cpu {
namespace {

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
    const double work = double(product) * greater(rows_, 8); // fewer rows wait for the weights
    threads =
        work / kWorkOfThread < threads ? int(greater(1, Index(work / kWorkOfThread))) : threads;
    const Index panels = ceilDiv(rows_, kStripSize);
    // Each group reads the weights anew, and packs them if they are not prepared.
    const Index most =
        clamped(kGroupBytes / greater(1, panelSize_ * sizeof(W)), 1, problem_.weights ? 8 : 24);
    const Index step =
        kStripSize * ceilDiv(panels, lesser(panels, roundUp(ceilDiv(panels, most), threads)));
    const Index groups = ceilDiv(rows_, step);
    const Index runsAtOnce =
        clamped(2 * kWorkOfThread * runs_ / greater(1, product * lesser(step, rows_)), 1, runs_);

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
  using Strip = typename Strips<Kind>::Strip;

  static constexpr Index kRun = 4;                // strips whose results leave together
  static constexpr Index kGroupBytes = 384 << 10; // panels that should stay in L2
  static constexpr Index kWorkOfThread = 4096;    // multiply-adds that repay waking one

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

    const Matrix out = matrixOf(problem_.out, 0, 0).at(rows.begin, outputs.begin);
    const bool isPlain =
        out.dtype == DType::Float32 && out.colStride == 1 && outputs.size() == width;
    alignas(64) float results[kStripSize * kRun * kStripSize];
    for (Index row = 0; row < rows.size(); row += kStripSize, panels += panelSize_) {
      const Index count = lesser(kStripSize, rows.size() - row);
      float *const target =
          isPlain ? static_cast<float *>(out.data) + out.at(row, 0).offset : results;
      const Index targetStride = isPlain ? out.rowStride : width;
      float *const sums = problem_.activation ? results : target;
      for (Index n = 0; n < run.size(); ++n) {
        const Index first = n * kStripSize;
        for (Index r = 0; isPlain && r < count; ++r)
          __builtin_prefetch(target + r * targetStride + first, 1);
        multiplyStrip<Kind>(strips[n], panels, count,
                            {scales + first, biases + first, inputScales + row, sums + first,
                             problem_.activation ? width : targetStride});
      }
      if (problem_.activation)
        problem_.activation(results, width, target, targetStride, count, width);
      if (!isPlain)
        unpack<float>(results, width, count, outputs.size(), out.at(row, 0));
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
