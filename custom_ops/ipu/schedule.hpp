// Divides a bucket's work so that it fits a bound on memory, with as little code as it can.
//
// A stage copies some lines' operands to all tiles, calls code that every stage shares, and copies
// the results back. Copies are static, so a tile has code for each piece that it exchanges in
// each stage. To need fewer stages, the shared code can be a loop, each pass of which slices a few
// of the stage's lines. But it must first deal every row to all tiles, in very short pieces.
#pragma once

#include <optional>

#include "lines.hpp"

namespace popsparse_py::detail {

inline std::size_t ceilDiv(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

/// A row of a sliced tensor is dealt to the tiles in units of this many bytes.
constexpr std::size_t kAtomBytes = 4;
/// What any step of a program is taken to cost a tile, in pieces of 4 bytes of code: its control
/// code, synchronisation and vertex state.
constexpr std::size_t kPiecesPerStep = 128;

/// How a bucket uses the rows of an operand or a result.
struct Access {
  Indices rows;           ///< `perLine` for each line of the bucket.
  std::size_t perLine;    ///< 1, or the length of the bucket.
  std::size_t rowBytes;   ///< Of one sample.
  std::size_t pieceBytes; ///< In which a row lies in its table.
  std::size_t tableRows;
  bool repeats;  ///< Whether slots share rows.
  bool isShared; ///< Whether all samples share one table.
  /// For a result: an operand of the same form, whose place it takes as a loop uses that up.
  std::optional<std::size_t> replaces = {};
};

struct Demand {
  std::size_t samples, lines;
  std::vector<Access> accesses;
  std::size_t workBytes; ///< The intermediate results for one line of one sample.
};

/// Samples go in sets, and an item is one line of one set. The last stage may end in padding.
struct Schedule {
  std::size_t samples; ///< In a set.
  std::size_t items;   ///< In all.
  std::size_t stages;
  std::size_t passes;  ///< In a stage.
  std::size_t perPass; ///< Items.
  /// For each access. If not 0, a stage holds this many distinct rows, and passes look them up.
  Indices capacities;

  std::size_t perStage() const { return passes * perPass; }
};

/// The rows of a stage's slots, in a table that has each set's rows in turn.
Indices rowsOfStage(const Access &access, const Schedule &schedule, std::size_t stage);
Indices distinct(Indices rows);
/// The first access that looks up the same rows as this one, or else this one.
std::size_t ownerOfOffsets(const std::vector<Access> &accesses, const Schedule &schedule,
                           std::size_t n);

/// `bound` is in bytes over all tiles. One line of one sample is never divided.
Schedule scheduleFor(const Demand &demand, std::size_t bound, std::size_t tiles);

} // namespace popsparse_py::detail
