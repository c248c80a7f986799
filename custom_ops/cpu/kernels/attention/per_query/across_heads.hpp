// Decoding on keys that are stored token by token, as pages are. One head's keys then lie in short
// pieces, far apart, which memory delivers slowly. So neighbouring heads take each chunk in turn,
// and fetch the next one in whole rows.
#pragma once

#include "../schedule.hpp"
#include "forward.hpp"

#include <optional>

namespace popsparse_py::cpu {
namespace {

constexpr Index kMostHeadsAcross = 8;

/// How many heads of keys a task takes together, or 1 if this schedule does not suit.
inline Index headsAcross(const Layout &layout, const Attention &problem, int threads) {
  const auto byToken = [](const Tensor &x) {
    return x.size[3] > 1 && x.stride[3] == 1 && x.stride[1] == x.size[3];
  };
  if (scheduleOf(layout, problem) != Schedule::Decode || problem.indices.data ||
      layout.groups > layout.samples || !byToken(problem.k) || !byToken(problem.v))
    return 1;
  const Index keyHeads = problem.k.size[1];
  const Index forEachThread = keyHeads / ceilDiv(threads, problem.q.size[0]);
  return clamped(forEachThread, 1, kMostHeadsAcross);
}

template <class T> class AcrossHeadsForward {
public:
  AcrossHeadsForward(const Head &first, Index keyHeads, Index sharing, Index queries)
      : first_(first), count_(keyHeads) {
    for (Index n = 0; n < count_; ++n)
      members_[n].emplace(Head(first.problem, first.batch, first.head + n * sharing), sharing,
                          queries);
  }

  void run(Range queries, const KeyList &list) {
    for (Index n = 0; n < count_; ++n)
      members_[n]->pass.start(queries);
    list.forEachChunk(kQueryKeys, [&](const KeyChunk &chunk) {
      const Index share = ceilDiv(chunk.following, count_);
      for (Index n = 0; n < count_; ++n) {
        const Range own = piece(n, share, chunk.following);
        for (Index next = own.begin; next < own.end; ++next)
          fetch(chunk.keys[chunk.count + next]);
        members_[n]->pass.step({chunk.keys, chunk.seenBy, chunk.count}, queries);
      }
    });
    for (Index n = 0; n < count_; ++n)
      members_[n]->pass.finish(queries);
  }

private:
  struct Member {
    Member(const Head &first, Index heads, Index queries)
        : head(first), pass(head, heads, queries) {}
    const Head head;
    PerQueryForward<T> pass;
  };

  /// Alternating between the key's row and the value's keeps two streams from memory busy.
  void fetch(Index key) const {
    const Matrix values = first_.values().at(key, 0);
    withElements<T>(first_.keys().at(key, 0), [&](const auto *keyRow) {
      using Element = std::remove_reference_t<decltype(*keyRow)>;
      const Element *const valueRow = static_cast<Element *>(values.data) + values.offset;
      const Index keyLength = count_ * first_.dim, valueLength = count_ * first_.valueDim;
      for (Index n = 0; n < greater(keyLength, valueLength); n += kCacheLine<Element>) {
        __builtin_prefetch(keyRow + lesser(n, keyLength - 1));
        __builtin_prefetch(valueRow + lesser(n, valueLength - 1));
      }
    });
  }

  const Head &first_;
  const Index count_;
  std::optional<Member> members_[kMostHeadsAcross];
};

template <class T>
void decodeAcrossHeads(const Layout &layout, const Attention &problem, Index across, int threads) {
  const Index keyHeads = problem.k.size[1], sharing = problem.q.size[1] / keyHeads;
  const Index splits = ceilDiv(keyHeads, across);
  parallelFor(problem.q.size[0] * splits, threads, [&](Index task) {
    const Range own = piece(task % splits, across, keyHeads);
    const Head first(problem, task / splits, own.begin * sharing);
    walkPanels(layout, first, 0, 1, FiniteCheck<T>{first, own.size() * sharing},
               AcrossHeadsForward<T>(first, own.size(), sharing, layout.rows));
  });
}

} // namespace
} // namespace popsparse_py::cpu
