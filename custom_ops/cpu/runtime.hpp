// Threads and scratch memory for the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace popsparse_py::cpu {

/// Calls `task(context, n)` for each n below `count`, dealing them out in order to whichever of
/// `threads` threads is free. Rethrows the first exception.
void runTasks(std::int64_t count, int threads, void (*task)(const void *, std::int64_t),
              const void *context);

/// Large allocations are fresh from the system, and faulting them in by small pages can take a
/// fifth of a kernel's time. This asks for huge ones, where whole ones fit.
void preferHugePages(void *data, std::size_t bytes);

struct Scratch {
  void *data;
  std::size_t bytes;
};

/// Uninitialised memory aligned to a cache line. Each thread keeps up to 64 MiB of what it has
/// released, since fresh pages cost a noticeable part of a product's time.
Scratch acquireScratch(std::size_t bytes);
void releaseScratch(Scratch scratch) noexcept;

} // namespace popsparse_py::cpu
