// Cuts a layout into rectangles, each of which takes one call of a general primitive.
#pragma once

#include <cstddef>
#include <vector>

#include "../core/layout_view.hpp"

namespace popsparse_py::detail {

using Indices = std::vector<std::size_t>;

/// A line is a block row or a block column, numbered through all groups.
enum class Axis { Rows, Columns };

/// Some lines of some samples, as a grid of `lines` by `length` slots. Short lines end in padding.
struct Pass {
  std::size_t firstSample, samples;
  std::size_t length;
  Indices lines;
  Indices blocks;    ///< The stored blocks of these lines.
  Indices slots;     ///< Where each of `blocks` lies in the grid.
  Indices crossings; ///< For each slot, its line on the other axis. Padding repeats the last.
};

struct Plan {
  std::vector<Pass> passes;
  Indices emptyLines;
};

/// The temporary bytes that one sample needs, and the bound on a pass, or 0.
struct Budget {
  std::size_t perLine, perSlot, bound;
};

/// Lines of similar length share a bucket, and there are at most four buckets whatever the size of
/// the layout. A bucket is one pass, unless the budget splits it.
Plan planPasses(const LayoutView &layout, Axis axis, std::size_t batch, const Budget &budget);

} // namespace popsparse_py::detail
