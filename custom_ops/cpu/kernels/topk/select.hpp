// Top-k block selection. It holds the scores of only a few queries at a time.
#pragma once

#include "pooled_columns.hpp"
#include "ranking.hpp"
#include "visible_keys.hpp"

namespace popsparse_py::cpu {
namespace {

/// For the lists of one key head of one batch element. A voter is one query of the heads that share
/// both a list and a group of the layout. A block's score is the sum over the row's voters that
/// attend to it.
template <class T> class Chooser {
public:
  /// `first` is the first of the query heads that read the key head.
  Chooser(const Layout &layout, const Choice &choice, const Head &first)
      : layout_(layout), choice_(choice), problem_(choice.attention), first_(first),
        sharing_(problem_.q.size[1] / problem_.k.size[1]),
        headsPerList_(problem_.q.size[1] / problem_.indices.size[1]),
        headsPerVoter_(layout.groups > layout.samples ? 1 : headsPerList_),
        summariser_(first, choice.summaries.bounds), columns_(first, choice.summaries, summariser_),
        visible_(layout, first), ranking_(columns_.blocks, problem_.indices.size[3]),
        mostVoters_(lesser(kMostVoters, sharing_ * layout.rows)),
        features_(mostVoters_ * summariser_.features), scores_(mostVoters_ * columns_.stride()),
        summary_(summariser_.features) {}

  void run(Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Range queries = piece(row, problem_.qBlockSize, layout_.rows);
      for (Index list = 0; list < sharing_; list += headsPerList_)
        for (Index head = list; head < list + headsPerList_; head += headsPerVoter_)
          for (Index query = queries.begin; query < queries.end; ++query)
            addVoter({head, query,
                      head + headsPerVoter_ == list + headsPerList_ && query + 1 == queries.end});
    }
    countVotes();
    ranking_.flush();
  }

private:
  static constexpr Index kMostVoters = 24;

  struct Voter {
    Index head, query; ///< `head` is counted from the first.
    bool endsRow;
  };

  Range blocksOf(Range keys) const {
    return {keys.begin / problem_.kvBlockSize, ceilDiv(keys.end, problem_.kvBlockSize)};
  }

  Head look(const Voter &voter) {
    const Head head = first_.sibling(voter.head);
    visible_.find(head, QueryPanels(layout_, head), voter.query);
    return head;
  }

  void addVoter(const Voter &voter) {
    const Head head = look(voter);
    wanted_ = hull(wanted_, blocksOf(visible_.span()));
    T *const features = features_ + voterCount_ * summariser_.features;
    std::fill_n(features, summariser_.features, 0);
    for (Index n = 0; n < headsPerVoter_; ++n)
      summariser_.addFeatures(head.sibling(n).rows(problem_.q, voter.query), features);
    voters_[voterCount_++] = voter;
    if (voterCount_ == mostVoters_)
      countVotes();
  }

  void countVotes() {
    columns_.score(features_, voterCount_, wanted_, scores_);
    for (Index n = 0; n < voterCount_; ++n)
      vote(voters_[n], features_ + n * summariser_.features, scores_ + n * columns_.stride());
    voterCount_ = 0, wanted_ = {0, 0};
  }

  void vote(const Voter &voter, const T *features, T *scores) {
    const Head head = look(voter);
    Index done = 0;
    for (const Range run : visible_) {
      const Range blocks = {greater(blocksOf(run).begin, done), blocksOf(run).end};
      if (blocks.size() <= 0)
        continue;
      // Only a block at the end of a run can hold another document's keys.
      if (choice_.byKeptKeys || problem_.kSegments.data) {
        scoreAlone(head, voter.query, blocks.begin, features, scores);
        if (blocks.size() > 1)
          scoreAlone(head, voter.query, blocks.end - 1, features, scores);
      }
      ranking_.add(blocks, scores);
      done = blocks.end;
    }
    const auto force = [&](Range keys) { ranking_.force(blocksOf(keys)); };
    visible_.forEarliest(choice_.first, force);
    visible_.forNearest(lesser(choice_.local, layout_.cols), voter.query - head.distance(), force);
    if (voter.endsRow) {
      const Matrix list = matrixOf(problem_.indices, head.batch, head.head / headsPerList_)
                              .at(voter.query / problem_.qBlockSize, 0);
      ranking_.endRow(static_cast<std::int64_t *>(list.data) + list.offset);
    }
  }

  /// Scores a block anew from the query's own document's keys, if its summary has others too.
  void scoreAlone(const Head &head, Index query, Index block, const T *features, T *scores) const {
    const Range keys = columns_.keys(block);
    const std::int64_t segment = head.querySegment(query);
    const auto counts = [&](Index key) {
      return choice_.byKeptKeys ? visible_.contains(key)
                                : !head.isMasked(key) && head.keySegment(key) == segment;
    };
    Index key = keys.begin;
    while (key < keys.end && (counts(key) || head.isMasked(key)))
      ++key;
    if (key == keys.end)
      return;
    summariser_.summarise(keys, counts, summary_);
    T score = 0;
    for (Index d = 0; d < summariser_.features; ++d)
      score += features[d] * summary_[d];
    scores[block] = score;
  }

  const Layout &layout_;
  const Choice &choice_;
  const Attention &problem_;
  const Head &first_;
  const Index sharing_, headsPerList_, headsPerVoter_;
  const Summariser<T> summariser_;
  const SummaryColumns<T> columns_;
  VisibleKeys visible_;
  Ranking<T> ranking_;
  const Index mostVoters_;
  const Buffer<T> features_, scores_, summary_;
  Voter voters_[kMostVoters];
  Index voterCount_ = 0;
  Range wanted_ = {0, 0}; // the blocks that the waiting voters attend to lie in here
};

/// The indices must be contiguous, and have a group for each query head or for each key head.
template <class T> void choose(const Layout &layout, const Choice &choice, int threads) {
  const Attention &problem = choice.attention;
  const Index *size = problem.q.size, keyHeads = problem.k.size[1], units = size[0] * keyHeads;
  const Index rows = problem.indices.size[2], blocks = ceilDiv(layout.cols, problem.kvBlockSize);
  // Packing the summaries costs as much as a few queries do.
  threads =
      threadsFor(double(size[0]) * size[1] * (size[2] + 4) * blocks * (size[3] + 32), threads);
  const Index most = clamped(layout.rows / 256, lesser(ceilDiv(threads, units), rows), rows);
  const Index step = ceilDiv(rows, threads == 1 ? 1 : lesser(ceilDiv(16 * threads, units), most));
  const Index parts = ceilDiv(rows, step);
  parallelFor(units * parts, threads, [&](Index task) {
    const Index unit = task % units, part = parts - 1 - task / units; // later rows take longer
    const Head first(problem, unit / keyHeads, unit % keyHeads * (size[1] / keyHeads));
    Chooser<T>(layout, choice, first).run(piece(part, step, rows));
  });
}

} // namespace
} // namespace popsparse_py::cpu
