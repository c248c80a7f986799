// The runtime of the Python module: its threads are OpenMP's, which it shares with torch.
#include "openmp.hpp"
#include "scratch_pool.hpp"

#include <atomic>
#include <exception>

#include <pthread.h>

namespace popsparse_py::cpu {
namespace {

// A fork copies no thread but its caller, and OpenMP would wait for ever for the rest of that
// one's team. So in the child, that thread runs all tasks itself.
thread_local bool hasLedTeam = false, hasLostTeam = false;
[[maybe_unused]] const int watchesForks =
    pthread_atfork(nullptr, nullptr, [] { hasLostTeam = hasLedTeam; });

struct Team {
  const std::int64_t count;
  void (*const task)(const void *, std::int64_t);
  const void *const context;
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> hasFailed{false};
  std::exception_ptr failure = nullptr;

  void work() noexcept {
    try {
      for (std::int64_t n = next++; n < count; n = next++)
        task(context, n);
    } catch (...) {
      next = count;
      if (!hasFailed.exchange(true))
        failure = std::current_exception();
    }
  }
};

} // namespace

ParallelRegion parallelRegion = nullptr;

void runTasks(std::int64_t count, int threads, void (*task)(const void *, std::int64_t),
              const void *context) {
  if (threads <= 1 || count <= 1 || hasLostTeam || !parallelRegion) {
    for (std::int64_t n = 0; n < count; ++n)
      task(context, n);
    return;
  }
  hasLedTeam = true;
  Team team = {count, task, context};
  parallelRegion([](void *own) { static_cast<Team *>(own)->work(); }, &team, threads, 0);
  if (team.failure)
    std::rethrow_exception(team.failure);
}

} // namespace popsparse_py::cpu
