// The dense operand of a product, repacked so that the inner loop reads it in order.
#pragma once

#include "matrix.hpp"

namespace popsparse_py::cpu {
namespace {

/// The most that one call packs of a dense operand at a time, if a panel is no larger.
constexpr Index kPackedDenseBytes = 16 << 20;

/// Packs `rows` x `cols` of `from` into panels of `paddedRows` x `width`, one after another.
/// `columnsOf(panel)` says which columns each one holds; the rest of it is zero.
template <class T, class Columns>
void packPanels(const Matrix &from, Index rows, Index paddedRows, Index panels, Index width,
                const Columns &columnsOf, T *to, int threads) {
  // Either way, the source is read along its few longest runs.
  const bool byRows = from.colStride == 1;
  const Index rowStep = byRows ? 16 : 512, panelStep = byRows ? 64 : 1;
  const Index rowPieces = ceilDiv(rows, rowStep), pieces = rowPieces * ceilDiv(panels, panelStep);
  const Index tasks = lesser(pieces, 4 * threads);
  parallelFor(tasks, threads, [&](Index task) {
    for (Index n = pieces * task / tasks; n < pieces * (task + 1) / tasks; ++n) {
      const Range down = piece(n % rowPieces, rowStep, rows);
      const Range across = piece(n / rowPieces, panelStep, panels);
      for (Index panel = across.begin; panel < across.end; ++panel) {
        const Range columns = columnsOf(panel);
        pack(from.at(down.begin, columns.begin), down.size(), columns.size(),
             to + (panel * paddedRows + down.begin) * width, width, width);
      }
    }
  });
  for (Index panel = 0; panel < panels && rows < paddedRows; ++panel)
    zero(to + (panel * paddedRows + rows) * width, (paddedRows - rows) * width);
}

} // namespace
} // namespace popsparse_py::cpu
