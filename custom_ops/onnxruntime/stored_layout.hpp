// Reads a layer's `layout` tensor (docs/formats.md). It checks every rule of that format, as
// _layout/serialization.py does, since the kernels follow a layout's numbers blindly.
#pragma once

#include "../cpu/problems.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace popsparse_py::ort {

using cpu::Index;

class StoredLayout : public cpu::Layout {
public:
  /// Copies `count` words, which for an int8 layer start with its tag.
  StoredLayout(const void *data, Index count, bool isInt8) : words_(count) {
    require(count >= isInt8 + kHeader, "it has no header");
    std::memcpy(words_.data(), data, count * sizeof words_[0]);
    const Index form = isInt8 ? -Index(words_[0]) : 1;
    requireVersion("int8 format", form, 2);
    readTables(words_.data() + isInt8, count - isInt8);
    checkBlocks();
    checkTiles();
    checkEdges();
    if (form == 2) {
      rotation = largestRotation();
      require(rotation > 1, "its tag promises a rotation, but it allows none");
    }
  }
  StoredLayout(const StoredLayout &) = delete;
  StoredLayout &operator=(const StoredLayout &) = delete;

  Index rotation = 1;

private:
  static constexpr Index kHeader = 9, kMostBlockElements = 1 << 24, kMostBlockLines = 1 << 27;

  static void require(bool condition, const char *fault) {
    if (!condition)
      throw std::invalid_argument(std::string("the layout is corrupt: ") + fault);
  }

  static void requireVersion(const std::string &format, Index version, Index latest) {
    require(version >= 1, "it has no valid version");
    if (version > latest)
      throw std::invalid_argument("the layout has version " + std::to_string(version) + " of the " +
                                  format + ", but this library reads only up to " +
                                  std::to_string(latest) + ": upgrade popsparse_py");
  }

  void readTables(const std::int32_t *words, Index count) {
    requireVersion("layout format", words[0], 1);
    rows = words[1], cols = words[2], blockHeight = words[3], blockWidth = words[4];
    const Index blocks = words[7];
    numTiles = words[8];
    require(std::min({rows, cols, blockHeight - 1, blockWidth - 1, blocks, numTiles}) >= 0 &&
                blockElements() <= kMostBlockElements &&
                std::max(gridRows(), gridCols()) <= kMostBlockLines,
            "its sizes are impossible");
    require(words[5] == 1 && words[6] == 0, "it has groups");
    require(count == kHeader + gridRows() + 1 + 2 * blocks + numTiles * tileBytes() / 4,
            "its length is not what its header promises");
    rowOffsets = words + kHeader;
    blockCols = rowOffsets + gridRows() + 1;
    tileIds = blockCols + blocks;
    tiles = reinterpret_cast<const std::uint8_t *>(tileIds + blocks);
    require(rowOffsets[0] == 0 && numBlocks() == blocks && std::is_sorted(rowOffsets, blockCols),
            "its row offsets are wrong");
  }

  void checkBlocks() const {
    const Index lines = gridRows(), end = gridCols();
    for (Index row = 0; row < lines; ++row)
      for (Index n = rowOffsets[row], last = -1; n < rowOffsets[row + 1]; last = blockCols[n++])
        require(last < blockCols[n] && blockCols[n] < end, "a column is out of range or of order");
  }

  void checkTiles() const {
    Index used = 0;
    for (Index n = 0, blocks = numBlocks(); n < blocks; ++n) {
      require(tileIds[n] >= kFullTile && tileIds[n] <= used, "a tile id is out of order");
      used += tileIds[n] == used;
    }
    require(used == numTiles, "its blocks use other tiles than it holds");
    std::set<std::string_view> distinct;
    for (Index tile = 0; tile < numTiles; ++tile) {
      Index kept = 0;
      for (Index bit = 0; bit < tileBytes() * 8; ++bit) {
        require(bit < blockElements() || !isSet(tile, bit), "a tile has a spare bit set");
        kept += isSet(tile, bit);
      }
      const char *const bytes = reinterpret_cast<const char *>(tiles) + tile * tileBytes();
      require(kept > 0 && kept < blockElements() && distinct.emplace(bytes, tileBytes()).second,
              "a tile is empty, full or repeated");
    }
  }

  void checkEdges() const {
    // How far each tile reaches. A full block comes first.
    std::vector<Index> heights(1 + numTiles), widths(1 + numTiles);
    heights[0] = blockHeight, widths[0] = blockWidth;
    for (Index tile = 0; tile < numTiles; ++tile)
      for (Index bit = 0; bit < blockElements(); ++bit)
        if (isSet(tile, bit)) {
          heights[1 + tile] = bit / blockWidth + 1;
          widths[1 + tile] = std::max(widths[1 + tile], bit % blockWidth + 1);
        }
    for (Index row = 0, lines = gridRows(); row < lines; ++row)
      for (Index n = rowOffsets[row]; n < rowOffsets[row + 1]; ++n)
        require(row * blockHeight + heights[1 + tileIds[n]] <= rows &&
                    blockCols[n] * blockWidth + widths[1 + tileIds[n]] <= cols,
                "it keeps elements outside the shape");
  }

  /// The largest whose groups of columns are kept or masked whole.
  Index largestRotation() const {
    Index size = std::gcd(std::gcd(blockWidth, cols), cpu::kLargestRotation);
    for (Index tile = 0; tile < numTiles; ++tile)
      for (Index bit = 1; bit < blockElements(); ++bit)
        if (isSet(tile, bit) != isSet(tile, bit - 1))
          size = std::gcd(size, bit);
    return size;
  }

  bool isSet(Index tile, Index bit) const {
    return tiles[tile * tileBytes() + bit / 8] >> bit % 8 & 1;
  }

  std::vector<std::int32_t> words_;
};

} // namespace popsparse_py::ort
