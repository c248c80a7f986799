// Builds the program that a schedule describes.
#pragma once

#include <functional>

#include "builder.hpp"
#include "schedule.hpp"

namespace popsparse_py::detail {

/// From [groups, slots of a line, a, b] for each operand, to the same for each result.
using Compute = std::function<Tensors(const Builder &, const Tensors &)>;

/// For an operand and a number of groups: [groups, slots of a line * a, b] that lies where the
/// computation wants it, or else an invalid tensor.
using Wanted = std::function<poplar::Tensor(std::size_t, std::size_t)>;

/// `operands` and `results` are [samples or 1, rows, a, b], and `accesses` has an entry for each,
/// in that order. A result's slot that repeats the row before it is padding, and is not written.
void runStages(const Builder &builder, const Schedule &schedule,
               const std::vector<Access> &accesses, const Tensors &operands, const Tensors &results,
               const Wanted &wanted, const Compute &compute);

} // namespace popsparse_py::detail
