#include "passes.hpp"

#include <algorithm>
#include <map>

namespace popsparse_py::detail {
namespace {

using std::size_t;

// Each bucket costs compile time and code on every tile. Four pad a triangle by a quarter, and a
// further one is not worth having once the padding is below an eighth.
constexpr size_t kMaxBuckets = 4;
constexpr size_t kBlocksPerPaddingSlot = 8;

struct Entry {
  size_t block, crossing;
};
using Lines = std::vector<std::vector<Entry>>;

Lines linesOf(const LayoutView &layout, Axis axis) {
  const size_t gridRows = layout.gridRows(), gridCols = layout.gridCols();
  Lines lines(layout.groups * (axis == Axis::Rows ? gridRows : gridCols));
  for (size_t row = 0; row < layout.groups * gridRows; ++row)
    for (size_t block = layout.rowOffsets[row]; block < size_t(layout.rowOffsets[row + 1]);
         ++block) {
      const size_t col = row / gridRows * gridCols + layout.blockCols[block];
      if (axis == Axis::Rows)
        lines[row].push_back({block, col});
      else
        lines[col].push_back({block, row});
    }
  return lines;
}

// The rising bucket lengths that need the fewest slots. The search is quadratic in the distinct
// lengths, and so linear in the blocks.
Indices bucketLengths(const Lines &lines, size_t blocks) {
  std::map<size_t, size_t> histogram;
  for (const auto &line : lines)
    if (!line.empty())
      ++histogram[line.size()];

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
  for (size_t buckets = 1; buckets < kMaxBuckets && best.back().slots > goodEnough; ++buckets)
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
  return best.back().lengths;
}

void addLine(Pass &pass, size_t line, const std::vector<Entry> &entries) {
  pass.lines.push_back(line);
  for (const Entry &entry : entries) {
    pass.blocks.push_back(entry.block);
    pass.slots.push_back(pass.crossings.size());
    pass.crossings.push_back(entry.crossing);
  }
  pass.crossings.resize(pass.lines.size() * pass.length, entries.back().crossing);
}

} // namespace

Plan planPasses(const LayoutView &layout, Axis axis, size_t batch, const Budget &budget) {
  const Lines lines = linesOf(layout, axis);
  const Indices lengths = bucketLengths(lines, layout.numBlocks());
  Plan plan;
  std::map<size_t, Indices> buckets;
  for (size_t line = 0; line < lines.size(); ++line)
    if (lines[line].empty())
      plan.emptyLines.push_back(line);
    else
      buckets[*std::lower_bound(lengths.begin(), lengths.end(), lines[line].size())].push_back(
          line);

  for (const auto &[length, members] : buckets) {
    const size_t lineBytes = budget.perLine + length * budget.perSlot;
    const size_t fit =
        budget.bound ? std::max<size_t>(budget.bound / lineBytes, 1) : members.size() * batch;
    const size_t samplesAtOnce = std::min(fit, batch), linesAtOnce = fit / samplesAtOnce;
    for (size_t sample = 0; sample < batch; sample += samplesAtOnce)
      for (size_t n = 0; n < members.size(); ++n) {
        if (n % linesAtOnce == 0)
          plan.passes.push_back(
              {sample, std::min(samplesAtOnce, batch - sample), length, {}, {}, {}, {}});
        addLine(plan.passes.back(), members[n], lines[members[n]]);
      }
  }
  return plan;
}

} // namespace popsparse_py::detail
