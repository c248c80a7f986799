// A borrowed view of a layout: block CSR, a tile id per block and a pool of bit-packed tiles.
#pragma once

#include <cstdint>

namespace popsparse_py {

/// The tile id of a block that keeps every element.
constexpr std::int32_t kFullTile = -1;

/// Blocks are ordered by group, block row and block column, and are row-major inside. The shape
/// need not be a multiple of the block: a block that overhangs it has a tile that masks the excess.
struct LayoutView {
  std::int64_t rows = 0, cols = 0; ///< Of one group, in elements.
  std::int64_t blockHeight = 1, blockWidth = 1;
  std::int64_t groups = 1;
  const std::int32_t *rowOffsets = nullptr; ///< [groups * gridRows() + 1]
  const std::int32_t *blockCols = nullptr;  ///< [numBlocks()]
  const std::int32_t *tileIds = nullptr;    ///< [numBlocks()]: a tile of the pool, or kFullTile.
  /// [numTiles][tileBytes()]: row-major bits, lowest first; 1 keeps.
  const std::uint8_t *tiles = nullptr;
  std::int64_t numTiles = 0;

  std::int64_t gridRows() const { return (rows + blockHeight - 1) / blockHeight; }
  std::int64_t gridCols() const { return (cols + blockWidth - 1) / blockWidth; }
  std::int64_t numBlocks() const { return rowOffsets[groups * gridRows()]; }
  std::int64_t blockElements() const { return blockHeight * blockWidth; }
  /// Tiles are padded with zeros to whole 32-bit words.
  std::int64_t tileBytes() const { return (blockElements() + 31) / 32 * 4; }

  /// Null for a full block.
  const std::uint8_t *tileOf(std::int64_t block) const {
    return tileIds[block] == kFullTile ? nullptr : tiles + tileIds[block] * tileBytes();
  }

  bool keeps(std::int64_t block, std::int64_t row, std::int64_t col) const {
    const std::uint8_t *tile = tileOf(block);
    const std::int64_t bit = row * blockWidth + col;
    return !tile || (tile[bit / 8] >> (bit % 8) & 1);
  }
};

} // namespace popsparse_py
