// Runs a sweep on its tables where they lie, one bucket of lines after another.
#pragma once

#include "sweep.hpp"

namespace popsparse_py::detail {

/// `rounds` is how often the program will run, which decides how much padding matters.
void runBuckets(const Builder &builder, const LayoutView &layout, const Sweep &sweep,
                std::size_t rounds, const Body &body);

} // namespace popsparse_py::detail
