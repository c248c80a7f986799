// Fetches rows from memory a line at a time, from inside loops that only compute.
#pragma once

#include "matrix.hpp"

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
    withElements<T>(matrix, [&](const auto *first) {
      constexpr Index line = 64 / sizeof *first;
      int count = left_;
      for (Index r = rows; r-- > 0 && matrix.colStride == 1;)
        for (Index c = roundUp(cols, line) - line; c >= 0 && count < kCapacity; c -= line)
          lines_[count++] = first + r * matrix.rowStride + c;
      left_ = count;
    });
  }

  /// Fetches one line into L2, of the rows added last.
  POPSPARSE_INLINE void step() {
    if (left_ > 0)
      __builtin_prefetch(lines_[--left_], 0, 2);
  }

private:
  static constexpr int kCapacity = 2048;
  const void *lines_[kCapacity];
  int left_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
