// The Python module's threads are those of torch's own OpenMP runtime. It is looked up rather than
// linked: a second runtime's threads would spin against torch's, and its file name differs between
// builds of torch. So one wheel serves them all, and any compiler can build it.
#pragma once

namespace popsparse_py::cpu {

/// `GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes all have.
using ParallelRegion = void (*)(void (*body)(void *), void *data, unsigned threads, unsigned flags);

/// While this is null, `runTasks` uses the calling thread alone.
extern ParallelRegion parallelRegion;

} // namespace popsparse_py::cpu
