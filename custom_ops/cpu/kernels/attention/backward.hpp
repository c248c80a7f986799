// The gradients of fused attention. The weights are recomputed from the saved row statistics.
// This file shares the work among threads, and adds up their sums in a fixed order.
#pragma once

#include "forward.hpp"
#include "key_block_major/backward.hpp"
#include "per_query/backward.hpp"
#include "query_tiled/backward.hpp"
#include "schedule.hpp"

namespace popsparse_py::cpu {
namespace {

/// A unit is one head of keys in memory. Its members are the query heads that read it: those of one
/// sample, or of all if the keys have a batch of 1. When there are too few units to occupy the
/// threads, each is cut into parts with sums of their own.
template <class W> class BackwardSchedule {
  using T = SumOf<W>;

public:
  BackwardSchedule(const Layout &layout, const Attention &problem, int threads)
      : layout_(layout), problem_(problem), threads_(threads), keyHeads_(problem.k.size[1]),
        sharing_(problem.q.size[1] / keyHeads_), units_(problem.k.size[0] * keyHeads_),
        members_((problem.k.size[0] == 1 ? problem.q.size[0] : 1) * sharing_),
        together_(headsTogether(layout, problem)), panels_(ceilDiv(layout.rows, kPanelQueries)),
        keySize_(layout.cols * problem.k.size[3]),
        size_(keySize_ + layout.cols * problem.v.size[3]), parts_(chooseParts()),
        inPlace_(problem.gradK.dtype == kDType<T>),
        mostSlots_(problem.gradRelativeBias.data
                       ? lesser(problem.relativeBias.size[3], layout.rows + layout.cols)
                       : 0),
        relative_(units_ * parts_ * members_ * mostSlots_) {}

  void run() const {
    if (parts_ == 1)
      runWholeUnits();
    else
      runParts();
    if (problem_.gradRelativeBias.data)
      addRelativeSums();
  }

private:
  static constexpr Index kPartSumBytes = 256 << 20, kKeysPerTask = 1024;

  Index chooseParts() const {
    if (problem_.gradBias.data)
      return 1;
    const Index bytes = greater(1, units_ * size_ * sizeof(T));
    const Index most = lesser(greater(units_ < threads_ ? 2 : 1, kPartSumBytes / bytes),
                              greater(panels_, members_ / together_));
    Index parts = 1;
    while (parts < most && 10 * units_ * parts < 9 * roundUp(units_ * parts, threads_))
      ++parts;
    return parts;
  }

  void runWholeUnits() const {
    parallelFor(units_, threads_, [&](Index unit) {
      const Buffer<T> scratch(inPlace_ ? 0 : size_);
      const HeadSums<T> sums = inPlace_ ? results(unit) : within(scratch);
      accumulate(unit, 0, sums);
      convert(unit, sums, {0, layout_.cols});
    });
  }

  void runParts() const {
    const Index firstInScratch = inPlace_ ? 1 : 0, inScratch = parts_ - firstInScratch;
    const Buffer<T> scratch(units_ * inScratch * size_);
    const auto sumsOf = [&](Index unit, Index part) {
      return part < firstInScratch
                 ? results(unit)
                 : within(scratch + (unit * inScratch + part - firstInScratch) * size_);
    };
    parallelFor(units_ * parts_, threads_, [&](Index n) {
      accumulate(n / parts_, n % parts_, sumsOf(n / parts_, n % parts_));
    });
    const Index pieces = ceilDiv(layout_.cols, kKeysPerTask);
    const Index dim = problem_.k.size[3], valueDim = problem_.v.size[3];
    parallelFor(units_ * pieces, threads_, [&](Index task) {
      const Index unit = task / pieces;
      const Range keys = piece(task % pieces, kKeysPerTask, layout_.cols);
      const auto add = [&](const T *from, T *to, Index width) {
        addRun<T>(from + keys.begin * width, 1, to + keys.begin * width, keys.size() * width);
      };
      const HeadSums<T> total = sumsOf(unit, 0);
      for (Index part = 1; part < parts_; ++part) {
        add(sumsOf(unit, part).keys, total.keys, dim);
        add(sumsOf(unit, part).values, total.values, valueDim);
      }
      convert(unit, total, keys);
    });
  }

  HeadSums<T> within(T *scratch) const { return {scratch, scratch + keySize_, {}}; }

  HeadSums<T> results(Index unit) const {
    return {static_cast<T *>(problem_.gradK.data) + unit * keySize_,
            static_cast<T *>(problem_.gradV.data) + unit * (size_ - keySize_),
            {}};
  }

  Head headOf(Index unit, Index member) const {
    return {problem_, unit / keyHeads_ + member / sharing_,
            unit % keyHeads_ * sharing_ + member % sharing_};
  }

  RelativeSums relativeSums(Index unit, Index part, Index member) const {
    if (mostSlots_ == 0)
      return {};
    const RelativeBias<T> table(headOf(unit, member));
    return {relative_ + ((unit * parts_ + part) * members_ + member) * mostSlots_,
            {table.slot(0, layout_.rows - 1), table.slot(layout_.cols - 1, 0) + 1},
            mostSlots_};
  }

  /// A part has some of the queries of every member or, if those are too few, some of the members.
  void accumulate(Index unit, Index part, HeadSums<T> sums) const {
    std::fill_n(sums.keys, keySize_, 0);
    std::fill_n(sums.values, size_ - keySize_, 0);
    if (mostSlots_ > 0)
      zero(relativeSums(unit, part, 0).sums, members_ * mostSlots_);
    const Index shares = panels_ >= parts_ ? parts_ : 1;
    for (Index member = 0; member < members_; member += together_)
      if (shares > 1 || member / together_ % parts_ == part) {
        sums.relative = relativeSums(unit, part, member);
        walk(headOf(unit, member), part % shares, shares, sums);
      }
  }

  void walk(const Head &head, Index part, Index parts, const HeadSums<T> &sums) const {
    const FiniteCheck<T> check = {head, together_};
    const Schedule schedule = scheduleOf(layout_, problem_);
    if (schedule == Schedule::QueryTiled)
      return walkPanels(layout_, head, part, parts, check, QueryTiledBackward<W>(head, sums));
    if (schedule == Schedule::KeyBlockMajor)
      return walkTiles(layout_, head, part, parts, check, [&](Index rows) {
        return KeyBlockMajorBackward<W>(layout_, head, rows, sums);
      });
    if constexpr (kIsPlain<W>) { // packed operands never get these schedules
      if (schedule == Schedule::Decode)
        walkPanels(layout_, head, part, parts, check,
                   PerQueryBackward<W>(head, together_, layout_.rows, sums));
      else
        walkQueries(layout_, head, part, parts, check,
                    PerQueryBackward<W>(head, together_, 1, sums));
    }
  }

  /// Writes these keys' sums in the dtype of the results, unless they were made there.
  void convert(Index unit, const HeadSums<T> &sums, Range keys) const {
    const auto write = [&](const T *from, const Tensor &grad) {
      const Index dim = grad.size[3];
      unpack(from + keys.begin * dim, dim, keys.size(), dim,
             matrixOf(grad, unit / keyHeads_, unit % keyHeads_).at(keys.begin, 0));
    };
    if (!inPlace_) {
      write(sums.keys, problem_.gradK);
      write(sums.values, problem_.gradV);
    }
  }

  void addRelativeSums() const {
    const Tensor &grad = problem_.gradRelativeBias;
    double *const table = static_cast<double *>(grad.data);
    zero(table, grad.size[2] * grad.size[3]);
    for (Index n = 0; n < units_ * parts_ && mostSlots_ > 0; ++n)
      for (Index member = 0; member < members_; ++member) {
        const RelativeSums own = relativeSums(n / parts_, n % parts_, member);
        double *const row = table + headOf(n / parts_, member).head * grad.stride[2];
        addRun<double>(own.sums, 1, row + own.slots.begin, own.slots.size());
      }
  }

  const Layout &layout_;
  const Attention &problem_;
  const int threads_;
  const Index keyHeads_, sharing_, units_, members_, together_, panels_;
  const Index keySize_, size_; ///< Elements of a unit's keys, and of its keys and values.
  const Index parts_;
  const bool inPlace_; ///< Whether the results have the type of the sums.
  const Index mostSlots_;
  const Buffer<double> relative_;
};

/// Scratch as a tensor with the first three of `size`, and then `width`.
template <class T> Tensor contiguous(T *data, const Index *size, Index width) {
  return {data,
          kDType<T>,
          {size[0], size[1], size[2], width},
          {size[1] * size[2] * width, size[2] * width, width, 1}};
}

/// All the gradients must be contiguous.
template <class W>
void attentionBackward(const Layout &layout, const Attention &problem, int threads) {
  if (const Tensor &bias = problem.gradBias; bias.data) {
    const Index *size = bias.size, *keySize = problem.k.size;
    zero(static_cast<double *>(bias.data), size[0] * size[1] * size[2] * size[3]);
    if (size[0] < keySize[0] || size[1] < keySize[1]) // then several units add to each element
      threads = 1;
  }
  Attention own = problem;
  using T = SumOf<W>;
  const Index *size = problem.out.size,
              rows = problem.isSecondPass ? size[0] * size[1] * size[2] : 0;
  const Buffer<T> stats(2 * rows), unused(rows * size[3]);
  if constexpr (kIsPlain<W>) {
    if (problem.isSecondPass) { // whose scores round differently, and so need their own statistics
      own.softmaxStats = contiguous<T>(stats, size, 2);
      Attention forward = own;
      forward.out = contiguous<T>(unused, size, size[3]);
      attentionForward<W>(layout, forward, threads);
    }
  }
  BackwardSchedule<W>(layout, own, attentionThreads(layout, own, threads)).run();
}

} // namespace
} // namespace popsparse_py::cpu
