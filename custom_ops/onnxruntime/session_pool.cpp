// The runtime of this library, in the place of cpu/runtime.cpp and its OpenMP.
#include "session_pool.hpp"

#include "../cpu/scratch_pool.hpp"
#include "values.hpp"

#include <atomic>
#include <exception>
#include <thread>
#include <utility>

namespace popsparse_py::ort {
namespace {

thread_local const SessionPool *current = nullptr;

struct Tasks {
  const std::int64_t count;
  void (*const task)(const void *, std::int64_t);
  const void *const context;
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> hasFailed{false};
  std::exception_ptr failure{};

  /// No exception may pass through onnxruntime's pool.
  static void work(void *pointer, std::size_t) noexcept {
    Tasks &tasks = *static_cast<Tasks *>(pointer);
    try {
      for (std::int64_t n = tasks.next++; n < tasks.count; n = tasks.next++)
        tasks.task(tasks.context, n);
    } catch (...) {
      tasks.next = tasks.count;
      if (!tasks.hasFailed.exchange(true))
        tasks.failure = std::current_exception();
    }
  }
};

} // namespace

SessionPool::SessionPool(Api api, const OrtKernelContext *context) : api(api), context(context) {
  current = this;
}

SessionPool::~SessionPool() { current = nullptr; }

int SessionPool::threads() {
  static const int cores = std::max(1, int(std::thread::hardware_concurrency()));
  return cores;
}

} // namespace popsparse_py::ort

void popsparse_py::cpu::runTasks(std::int64_t count, int threads,
                                 void (*task)(const void *, std::int64_t), const void *context) {
  ort::Tasks tasks = {count, task, context};
  if (threads <= 1 || count <= 1 || !ort::current) {
    ort::Tasks::work(&tasks, 0);
  } else {
    // The pool cannot nest its loops, so a task runs any tasks of its own by itself.
    const ort::SessionPool *const lent = std::exchange(ort::current, nullptr);
    const std::size_t workers = std::min<std::int64_t>(count, threads);
    OrtStatus *const status =
        lent->api.KernelContext_ParallelFor(lent->context, ort::Tasks::work, workers, 0, &tasks);
    ort::current = lent;
    ort::check(lent->api, status);
  }
  if (tasks.failure)
    std::rethrow_exception(tasks.failure);
}
