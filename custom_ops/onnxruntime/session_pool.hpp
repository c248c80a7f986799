// Lends the kernels the thread pool of the session that runs a node.
#pragma once

#include "c_api.hpp"

namespace popsparse_py::ort {

/// While one lives, `cpu::runTasks` on this thread shares its tasks with that pool.
class SessionPool {
public:
  SessionPool(Api api, const OrtKernelContext *context);
  ~SessionPool();
  SessionPool(const SessionPool &) = delete;
  SessionPool &operator=(const SessionPool &) = delete;

  /// The C API does not tell the size of a pool, so this is an upper bound. It only says into how
  /// many tasks work is cut, and no result depends on it.
  static int threads();

  const Api api;
  const OrtKernelContext *const context;
};

} // namespace popsparse_py::ort
