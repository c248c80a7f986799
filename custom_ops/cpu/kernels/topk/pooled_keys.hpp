// Pooled keys, which stand for a block in block selection: their mean, or their maxima and minima.
// A block's score is then a dot product with the query's features.
#pragma once

#include "../attention/head.hpp"

#include <algorithm>

namespace popsparse_py::cpu {
namespace {

template <class T> class Summariser {
public:
  Summariser(const Head &head, bool bounds)
      : features(bounds ? 2 * head.dim : head.dim), keys_(head.keys()), dim_(head.dim),
        bounds_(bounds), row_(dim_) {}

  const Index features;

  /// Summarises those of `keys` for which `counts(key)`, and returns how many that was. Keys are
  /// added in order, so a summary's bits do not depend on when it is made.
  template <class Counts> Index summarise(Range keys, const Counts &counts, T *summary) const {
    T *const row = row_, *const lowest = summary + (bounds_ ? dim_ : 0);
    Index count = 0;
    std::fill_n(summary, features, 0);
    for (Index key = keys.begin; key < keys.end; ++key) {
      if (!counts(key))
        continue;
      pack<T>(keys_.at(key, 0), 1, dim_, row, 0);
      if (!bounds_)
        for (Index d = 0; d < dim_; ++d)
          summary[d] += row[d];
      else
        for (Index d = 0; d < dim_; ++d) {
          const bool replaces = (count == 0) | (row[d] != row[d]); // NaN must show
          summary[d] = (replaces | (row[d] > summary[d])) ? row[d] : summary[d];
          lowest[d] = (replaces | (row[d] < lowest[d])) ? row[d] : lowest[d];
        }
      ++count;
    }
    for (Index d = 0; d < dim_ && !bounds_ && count > 1; ++d)
      summary[d] /= T(count);
    return count;
  }

  /// Adds a query's features: itself, or for bounds its positive and then its negative part.
  void addFeatures(const Matrix &query, T *sum) const {
    T *const row = row_;
    pack<T>(query, 1, dim_, row, 0);
    for (Index d = 0; d < dim_; ++d)
      sum[d] += bounds_ && row[d] < 0 ? 0 : row[d];
    for (Index d = 0; d < dim_ && bounds_; ++d)
      sum[dim_ + d] += row[d] > 0 ? 0 : row[d];
  }

private:
  const Matrix keys_;
  const Index dim_;
  const bool bounds_;
  const Buffer<T> row_;
};

/// The results must be contiguous.
template <class T> void summarise(const Summarise &problem, int threads) {
  constexpr Index keysPerTask = 4096;
  const Summaries &summaries = problem.summaries;
  const Index *const size = summaries.values.size;
  const Index width = summaries.width, step = ceilDiv(keysPerTask, width);
  const Index parts = ceilDiv(size[2], step);
  threads = threadsFor(8.0 * size[0] * size[1] * size[2] * width * size[3], threads);
  parallelFor(size[0] * size[1] * parts, threads, [&](Index task) {
    const Index matrix = task / parts;
    const Head head(problem.attention, matrix / size[1], matrix % size[1]);
    const Summariser<T> summariser(head, summaries.bounds);
    const Range own = piece(task % parts, step, size[2]);
    for (Index block = own.begin; block < own.end; ++block) {
      const Index count = summariser.summarise(
          {block * width, (block + 1) * width}, [&](Index key) { return !head.isMasked(key); },
          static_cast<T *>(summaries.values.data) + (matrix * size[2] + block) * size[3]);
      if (head.head == 0)
        static_cast<std::int64_t *>(summaries.counts.data)[head.batch * size[2] + block] = count;
    }
  });
}

} // namespace
} // namespace popsparse_py::cpu
