#include "lines.hpp"

#include <algorithm>
#include <map>

namespace popsparse_py::detail {
namespace {

using std::size_t;

// Each bucket costs compile time and code on every tile. A further one is not worth having once
// padding adds no more than half, as two buckets do to a triangle.
constexpr size_t kMaxBuckets = 4;
constexpr size_t kBlocksPerPaddingSlot = 2;

// The rising bucket lengths that need the fewest slots. The search is quadratic in the distinct
// lengths, and so linear in the blocks.
Indices bucketLengths(const Lines &lines, size_t worthwhile) {
  std::map<size_t, size_t> histogram;
  size_t blocks = 0;
  for (const auto &line : lines)
    if (!line.empty()) {
      ++histogram[line.size()];
      blocks += line.size();
    }

  // The best buckets so far for all the lines up to one of the lengths.
  struct Choice {
    size_t lines, slots;
    Indices lengths;
  };
  std::vector<Choice> best;
  size_t count = 0;
  for (const auto &[length, linesOfLength] : histogram) {
    count += linesOfLength;
    best.push_back({count, count * length, {length}});
  }
  if (best.empty())
    return {};

  const size_t goodEnough = blocks + blocks / kBlocksPerPaddingSlot;
  for (size_t buckets = 1; buckets < kMaxBuckets && best.back().slots > goodEnough; ++buckets) {
    const Choice fewer = best.back();
    // Downwards, so that each choice extends one that does not yet have the new bucket.
    for (auto choice = best.rbegin(); choice != best.rend(); ++choice) {
      const size_t length = choice->lengths.back();
      for (auto shorter = choice + 1; shorter != best.rend(); ++shorter) {
        const size_t slots = shorter->slots + (choice->lines - shorter->lines) * length;
        if (slots < choice->slots) {
          choice->slots = slots;
          choice->lengths = shorter->lengths;
          choice->lengths.push_back(length);
        }
      }
    }
    if (fewer.slots - best.back().slots <= worthwhile)
      return fewer.lengths;
  }
  return best.back().lengths;
}

} // namespace

Lines linesOf(const LayoutView &layout, Axis axis) {
  return linesOf(layout, axis, layout.groups, layout.groups);
}

Lines linesOf(const LayoutView &layout, Axis axis, size_t heads, size_t keyHeads) {
  const size_t gridRows = layout.gridRows(), gridCols = layout.gridCols();
  Lines lines(axis == Axis::Rows ? heads * gridRows : keyHeads * gridCols);
  for (size_t row = 0; row < heads * gridRows; ++row) {
    const std::int32_t *offsets = layout.rowOffsets + row % (layout.groups * gridRows);
    const size_t firstCol = row / gridRows / (heads / keyHeads) * gridCols;
    for (size_t block = offsets[0]; block < size_t(offsets[1]); ++block) {
      const size_t col = firstCol + layout.blockCols[block];
      if (axis == Axis::Rows)
        lines[row].push_back({block, col});
      else
        lines[col].push_back({block, row});
    }
  }
  return lines;
}

std::vector<Bucket> bucketsOf(const Lines &lines, size_t worthwhile) {
  std::vector<Bucket> buckets;
  for (const size_t length : bucketLengths(lines, worthwhile))
    buckets.push_back({length, {}});
  for (size_t line = 0; line < lines.size(); ++line) {
    const auto fits = [&](const Bucket &bucket) { return lines[line].size() <= bucket.length; };
    if (!lines[line].empty())
      std::find_if(buckets.begin(), buckets.end(), fits)->lines.push_back(line);
  }
  return buckets;
}

} // namespace popsparse_py::detail
