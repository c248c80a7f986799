// The dense operand of a product, repacked so that the inner loop reads it in order.
#pragma once

#include "matrix.hpp"

namespace popsparse_py::cpu {
namespace {

/// The most that one call packs of a dense operand at a time, if a panel is no larger.
constexpr Index kPackedDenseBytes = 16 << 20;

/// Fills panels of `paddedRows` x `width`, one after another. `packRows(panel, range, to)` copies
/// some of a panel's first `rows` from `from`; the others are zero.
template <class T, class PackRows>
void packPanels(const Matrix &from, Index rows, Index paddedRows, Index panels, Index width, T *to,
                int threads, const PackRows &packRows) {
  // Either way, the source is read along its few longest runs.
  const bool byRows = from.colStride == 1;
  const Index rowStep = byRows ? 16 : 512, panelStep = byRows ? 64 : 1;
  const Index rowPieces = ceilDiv(rows, rowStep), pieces = rowPieces * ceilDiv(panels, panelStep);
  const Index tasks = lesser(pieces, 4 * threads);
  parallelFor(tasks, threads, [&](Index task) {
    for (Index n = pieces * task / tasks; n < pieces * (task + 1) / tasks; ++n) {
      const Range down = piece(n % rowPieces, rowStep, rows);
      const Range across = piece(n / rowPieces, panelStep, panels);
      for (Index panel = across.begin; panel < across.end; ++panel)
        packRows(panel, down, to + (panel * paddedRows + down.begin) * width);
    }
  });
  for (Index panel = 0; panel < panels && rows < paddedRows; ++panel)
    zero(to + (panel * paddedRows + rows) * width, (paddedRows - rows) * width);
}

} // namespace
} // namespace popsparse_py::cpu
