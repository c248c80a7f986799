// Index arithmetic, scratch buffers and the division of work.
#pragma once

#include "../../problems.hpp"
#include "../../runtime.hpp"

#include <cstring>
#include <type_traits>

#define POPSPARSE_INLINE inline __attribute__((always_inline))
#define POPSPARSE_UNROLL _Pragma("GCC unroll 32")

namespace popsparse_py::cpu {
namespace {

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index clamped(Index x, Index low, Index high) { return greater(low, lesser(x, high)); }
constexpr Index ceilDiv(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index roundUp(Index a, Index b) { return ceilDiv(a, b) * b; }

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

/// The least range that holds both. An empty one counts for nothing.
inline Range hull(Range a, Range b) {
  if (a.size() <= 0 || b.size() <= 0)
    return a.size() > 0 ? a : b;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

/// The n-th piece of [0, total), in pieces of `step`.
constexpr Range piece(Index n, Index step, Index total) {
  return {n * step, lesser((n + 1) * step, total)};
}

template <class T> constexpr Index kCacheLine = 64 / sizeof(T);

/// A row stride of an odd number of cache lines, so that a column spreads over all cache sets.
template <class T> constexpr Index paddedStride(Index width) {
  return (ceilDiv(width, kCacheLine<T>) | 1) * kCacheLine<T>;
}

template <class T> void zero(T *data, Index count) { std::memset(data, 0, count * sizeof(T)); }

/// Uninitialised scratch memory. An empty one costs nothing, and is still not null.
template <class T> class Buffer {
public:
  explicit Buffer(Index count)
      : scratch_(count > 0 ? acquireScratch(count * sizeof(T)) : Scratch{this, 0}) {}
  ~Buffer() {
    if (scratch_.bytes > 0)
      releaseScratch(scratch_);
  }
  Buffer(const Buffer &) = delete;
  Buffer &operator=(const Buffer &) = delete;
  operator T *() const { return static_cast<T *>(scratch_.data); }

private:
  Scratch scratch_;
};

template <class Task> void parallelFor(Index count, int threads, const Task &task) {
  runTasks(
      count, threads,
      [](const void *context, Index n) { (*static_cast<const Task *>(context))(n); }, &task);
}

/// Waking the other threads costs about as much as 100,000 multiply-adds.
inline int threadsFor(double multiplyAdds, int threads) { return multiplyAdds < 2e5 ? 1 : threads; }

/// Calls `task(n, threads)` for each of `count` independent problems: several at once if there are
/// enough to go round, and otherwise one at a time with all threads.
template <class Task> void forEachProblem(Index count, int threads, const Task &task) {
  const bool across = count >= 4 * threads;
  parallelFor(count, across ? threads : 1, [&](Index n) { task(n, across ? 1 : threads); });
}

/// The n-th of `parts` ranges of `count` items with about equal work. `workBefore(item)` must rise
/// strictly, and be defined up to `count`.
template <class Work> Range shareOfWork(Index n, Index parts, Index count, const Work &workBefore) {
  const Index first = workBefore(0), total = workBefore(count) - first;
  const auto boundary = [&](Index part) {
    const Index target = first + total / parts * part + total % parts * part / parts;
    Index low = 0, high = count;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (workBefore(middle) < target)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  };
  return {boundary(n), boundary(n + 1)};
}

/// Calls `f` with `n`, from 1 to Max, as a compile-time constant.
template <int Max, class F> POPSPARSE_INLINE void withConstant(Index n, const F &f) {
  if constexpr (Max > 1) {
    if (n < Max)
      return withConstant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

} // namespace
} // namespace popsparse_py::cpu
