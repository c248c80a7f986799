// Sorts a layout's block rows or columns into rectangles, which suit the general primitives.
#pragma once

#include <cstddef>
#include <vector>

#include "../core/layout_view.hpp"

namespace popsparse_py::detail {

using Indices = std::vector<std::size_t>;

enum class Axis { Rows, Columns };

struct Slot {
  std::size_t block;
  std::size_t crossing; ///< Its line on the other axis.
};

/// A line is a block row or a block column, numbered through all groups.
using Lines = std::vector<std::vector<Slot>>;

Lines linesOf(const LayoutView &layout, Axis axis);
/// For rows in `heads` groups, of which neighbours share each of `keyHeads` groups of columns. The
/// layout has one group, or `heads`.
Lines linesOf(const LayoutView &layout, Axis axis, std::size_t heads, std::size_t keyHeads);

/// Lines that are padded to one length.
struct Bucket {
  std::size_t length;
  Indices lines;
};

/// At most four, whatever the size of the layout. Empty lines are in none. Lines share a bucket
/// unless another would save more than `worthwhile` slots.
std::vector<Bucket> bucketsOf(const Lines &lines, std::size_t worthwhile);

} // namespace popsparse_py::detail
