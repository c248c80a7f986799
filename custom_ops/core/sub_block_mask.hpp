// The logic of PopLibs' bsCreateMaskTensor, free of the Poplar SDK.
#pragma once

#include <cstdint>
#include <vector>

namespace popsparse_py {

/// Which side of the diagonal is masked. The diagonal starts at each group's top left, and is kept.
enum class SubBlockMask { None, ZeroUpperTriangle, ZeroLowerTriangle };

struct MaskTiles {
  /// The storage index of each stored block that touches the diagonal.
  std::vector<std::int64_t> diagBlocks;
  /// The tile of each entry of diagBlocks.
  std::vector<std::int64_t> tileIndex;
  /// [tiles][blockHeight][blockWidth], 1 where kept: one tile for each distinct difference between
  /// a block's top row and left column, in order of first use.
  std::vector<std::uint8_t> tiles;
  /// One flag for each row of all groups: it has stored blocks, and all their elements are masked.
  /// This differs on purpose from PopLibs, which lets one block flag a row that another keeps
  /// alive, and counts rows from the first group rather than their own.
  std::vector<std::uint8_t> emptyRows;
};

/// `sparsity` is [blockRows][blockCols], non-zero where a block is stored; `blockRows` counts all
/// groups. Throws std::invalid_argument for SubBlockMask::None, an empty block, a row count that
/// `groups` does not divide, and a stored block wholly on the masked side.
MaskTiles createMaskTiles(std::int64_t blockHeight, std::int64_t blockWidth, std::int64_t blockRows,
                          std::int64_t blockCols, const std::uint8_t *sparsity, SubBlockMask mask,
                          std::int64_t groups);

} // namespace popsparse_py
