// The runtime of the Python module: its threads are OpenMP's, which it shares with torch.
#include "scratch_pool.hpp"

#include <atomic>
#include <exception>

#include <pthread.h>

#ifndef _OPENMP
#error "the kernels need OpenMP: compile with -fopenmp"
#endif

namespace popsparse_py::cpu {
namespace {

// A fork copies no thread but its caller, and OpenMP would wait for ever for the rest of that
// one's team. So in the child, that thread runs all tasks itself.
thread_local bool hasLedTeam = false, hasLostTeam = false;
[[maybe_unused]] const int watchesForks =
    pthread_atfork(nullptr, nullptr, [] { hasLostTeam = hasLedTeam; });

} // namespace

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
