// The memory of runtime.hpp. A library includes this once, in the file that gives it threads.
#pragma once

#include "runtime.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <new>

#include <sys/mman.h>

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

} // namespace

void preferHugePages([[maybe_unused]] void *data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(kHugePage, kHugePage, data, bytes))
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Scratch acquireScratch(std::size_t bytes) { return pool.acquire(std::max<std::size_t>(bytes, 1)); }

void releaseScratch(Scratch scratch) noexcept { pool.release(scratch); }

} // namespace popsparse_py::cpu
