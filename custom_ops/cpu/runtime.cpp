#include "runtime.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>

#include <pthread.h>
#include <sys/mman.h>

#ifndef _OPENMP
#error "the kernels need OpenMP: compile with -fopenmp"
#endif

namespace popsparse_py::cpu {
namespace {

constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kKeptBytes = 0; // reuse would hide overruns from the sanitizer
#else
constexpr std::size_t kKeptBytes = 64 << 20;
#endif

class ScratchPool {
public:
  ~ScratchPool() {
    while (count_ > 0)
      std::free(remove(0).data);
  }

  Scratch acquire(std::size_t bytes) {
    for (std::size_t n = count_; n-- > 0;)
      if (free_[n].bytes >= bytes && free_[n].bytes / 2 <= bytes)
        return remove(n);
    const bool huge = bytes >= kHugePage / 2 && kKeptBytes > 0;
    if (huge)
      bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    void *data = nullptr;
    if (posix_memalign(&data, huge ? kHugePage : kCacheLine, bytes) != 0)
      throw std::bad_alloc();
    preferHugePages(data, bytes);
    return {data, bytes};
  }

  void release(Scratch scratch) {
    if (scratch.bytes > kKeptBytes)
      return std::free(scratch.data);
    while (count_ == free_.size() || bytes_ + scratch.bytes > kKeptBytes)
      std::free(remove(0).data);
    free_[count_++] = scratch;
    bytes_ += scratch.bytes;
  }

private:
  Scratch remove(std::size_t n) {
    const Scratch scratch = free_[n];
    std::copy(free_.begin() + n + 1, free_.begin() + count_--, free_.begin() + n);
    bytes_ -= scratch.bytes;
    return scratch;
  }

  std::array<Scratch, 48> free_{}; // oldest first
  std::size_t count_ = 0, bytes_ = 0;
};

thread_local ScratchPool pool;

// A fork copies no thread but its caller, and OpenMP would wait for ever for the rest of that
// one's team. So in the child, that thread runs all tasks itself.
thread_local bool hasLedTeam = false, hasLostTeam = false;
[[maybe_unused]] const int watchesForks =
    pthread_atfork(nullptr, nullptr, [] { hasLostTeam = hasLedTeam; });

} // namespace

void preferHugePages([[maybe_unused]] void *data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(kHugePage, kHugePage, data, bytes))
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Scratch acquireScratch(std::size_t bytes) { return pool.acquire(std::max<std::size_t>(bytes, 1)); }

void releaseScratch(Scratch scratch) noexcept { pool.release(scratch); }

void runTasks(std::int64_t count, int threads, void (*task)(const void *, std::int64_t),
              const void *context) {
  if (threads <= 1 || count <= 1 || hasLostTeam) {
    for (std::int64_t n = 0; n < count; ++n)
      task(context, n);
    return;
  }
  hasLedTeam = true;
  std::atomic<std::int64_t> next{0};
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    for (std::int64_t n = next++; n < count; n = next++)
      task(context, n);
  } catch (...) {
    next = count;
#pragma omp critical(popsparse_py_failure)
    if (!failure)
      failure = std::current_exception();
  }
  if (failure)
    std::rethrow_exception(failure);
}

} // namespace popsparse_py::cpu
