// Fetches rows from memory a line at a time, from inside loops that only compute.
#pragma once

#include "../common/matrix.hpp"

namespace popsparse_py::cpu {
namespace {

/// Starts to fetch a whole row at once.
template <class Element> POPSPARSE_INLINE void prefetchRow(const Element *row, Index length) {
  for (Index n = 0; n < length; n += kCacheLine<Element>)
    __builtin_prefetch(row + n);
}

class Prefetcher {
public:
  void clear() { left_ = 0; }
  Index left() const { return left_; }

  /// Rows that are not contiguous, or that do not fit, are left to the hardware.
  template <class T> void add(const Matrix &matrix, Index rows, Index cols) {
    addRows<T>(matrix, rows, cols, [](Index n) { return n; });
  }
  template <class T>
  void add(const Matrix &matrix, const std::int32_t *rows, Index count, Index cols) {
    addRows<T>(matrix, count, cols, [=](Index n) { return rows[n]; });
  }

  /// Fetches lines into L2, of the rows added last.
  POPSPARSE_INLINE void step(Index lines) {
    const int end = int(greater(0, left_ - lines));
    for (int n = left_; n > end;)
      __builtin_prefetch(lines_[--n], 0, 2);
    left_ = end;
  }

private:
  template <class T, class Row>
  void addRows(const Matrix &matrix, Index count, Index cols, const Row &row) {
    withElements<T>(matrix, [&](const auto *first) {
      constexpr Index line = 64 / sizeof *first;
      int added = left_;
      for (Index n = count; n-- > 0 && matrix.colStride == 1;)
        for (Index c = roundUp(cols, line) - line; c >= 0 && added < kCapacity; c -= line)
          lines_[added++] = first + row(n) * matrix.rowStride + c;
      left_ = added;
    });
  }

  static constexpr int kCapacity = 2048;
  const void *lines_[kCapacity];
  int left_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
