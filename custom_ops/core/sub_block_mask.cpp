#include "sub_block_mask.hpp"

#include <stdexcept>
#include <string>
#include <unordered_map>

namespace popsparse_py {
namespace {

using std::int64_t;

// One block against the diagonal. Element (r, c) lies on it when c == r + offset.
struct Triangle {
  int64_t height, width, offset;
  bool keepsLower;

  bool keeps(int64_t r, int64_t c) const { return keepsLower ? c <= r + offset : c >= r + offset; }
  bool keepsSomeOf(int64_t r) const { return keeps(r, keepsLower ? 0 : width - 1); }
  bool keepsAnything() const { return keepsSomeOf(keepsLower ? height - 1 : 0); }
  bool touchesDiagonal() const { return -height < offset && offset < width; }

  void appendTo(std::vector<std::uint8_t> &tiles) const {
    for (int64_t r = 0; r < height; ++r)
      for (int64_t c = 0; c < width; ++c)
        tiles.push_back(keeps(r, c));
  }
};

void checkArguments(int64_t blockHeight, int64_t blockWidth, int64_t blockRows, int64_t blockCols,
                    SubBlockMask mask, int64_t groups) {
  if (mask != SubBlockMask::ZeroUpperTriangle && mask != SubBlockMask::ZeroLowerTriangle)
    throw std::invalid_argument("the sub-block mask must name a triangle, got NONE");
  if (blockHeight < 1 || blockWidth < 1 || blockRows < 0 || blockCols < 0)
    throw std::invalid_argument("the block size must be positive, and the grid not negative");
  if (groups < 1 || blockRows % groups != 0)
    throw std::invalid_argument("groups must divide the " + std::to_string(blockRows) +
                                " rows of sparsity, got " + std::to_string(groups));
}

} // namespace

MaskTiles createMaskTiles(int64_t blockHeight, int64_t blockWidth, int64_t blockRows,
                          int64_t blockCols, const std::uint8_t *sparsity, SubBlockMask mask,
                          int64_t groups) {
  checkArguments(blockHeight, blockWidth, blockRows, blockCols, mask, groups);
  const bool keepsLower = mask == SubBlockMask::ZeroUpperTriangle;
  MaskTiles result;
  result.emptyRows.assign(blockRows * blockHeight, 0);
  std::unordered_map<int64_t, int64_t> tileAtOffset;
  int64_t stored = 0;

  for (int64_t row = 0; row < blockRows; ++row) {
    const int64_t top = row % (blockRows / groups) * blockHeight;
    const int64_t storedBefore = stored;
    // The block furthest to the kept side reaches every row that any block does.
    Triangle furthest{};
    for (int64_t col = 0; col < blockCols; ++col) {
      if (!sparsity[row * blockCols + col])
        continue;
      const Triangle block{blockHeight, blockWidth, top - col * blockWidth, keepsLower};
      if (!block.keepsAnything())
        throw std::invalid_argument("sparsity stores block " + std::to_string(stored) + " at [" +
                                    std::to_string(row) + ", " + std::to_string(col) +
                                    "], which is wholly " + (keepsLower ? "above" : "below") +
                                    " the diagonal, on the masked side");
      if (block.touchesDiagonal()) {
        const auto entry = tileAtOffset.emplace(block.offset, tileAtOffset.size());
        if (entry.second)
          block.appendTo(result.tiles);
        result.diagBlocks.push_back(stored);
        result.tileIndex.push_back(entry.first->second);
      }
      if (stored == storedBefore || !keepsLower)
        furthest = block;
      ++stored;
    }
    for (int64_t r = 0; stored > storedBefore && r < blockHeight; ++r)
      result.emptyRows[row * blockHeight + r] = !furthest.keepsSomeOf(r);
  }
  return result;
}

} // namespace popsparse_py
