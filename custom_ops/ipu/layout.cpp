// Reads and writes the stored form of a layout (docs/formats.md).
#include <algorithm>
#include <stdexcept>
#include <string>

#include "checks.hpp"
#include "popsparse_py.hpp"

namespace popsparse_py {
namespace {

using std::int32_t;
using std::int64_t;

constexpr int32_t kVersion = 1;
enum Header { Version, Rows, Cols, Height, Width, Groups, Grouped, Blocks, Tiles, HeaderSize };

void require(bool condition, const char *fault) {
  if (!condition)
    throw std::invalid_argument(std::string("the layout is corrupt: ") + fault);
}

bool allWithin(const int32_t *numbers, int64_t count, int64_t low, int64_t end) {
  return std::all_of(numbers, numbers + count, [=](int32_t n) { return low <= n && n < end; });
}

} // namespace

Layout::Layout(std::vector<int32_t> words)
    : words_(std::make_shared<const std::vector<int32_t>>(std::move(words))) {
  const int32_t *data = words_->data();
  const int64_t size = words_->size();
  require(size >= HeaderSize && data[Version] == kVersion, "it has no header of version 1");
  require(*std::min_element(data + Rows, data + Grouped) > 0 && data[Blocks] >= 0 &&
              data[Tiles] >= 0,
          "its header has an empty or negative size");
  view_.rows = data[Rows], view_.cols = data[Cols], view_.groups = data[Groups];
  view_.blockHeight = data[Height], view_.blockWidth = data[Width], view_.numTiles = data[Tiles];

  const int64_t blocks = data[Blocks], lines = view_.groups * view_.gridRows();
  const int64_t poolWords = size - HeaderSize - (lines + 1) - 2 * blocks;
  const int64_t tileWords = view_.tileBytes() / 4;
  require(poolWords % tileWords == 0 && poolWords / tileWords == view_.numTiles,
          "its length is not what its header promises");
  view_.rowOffsets = data + HeaderSize;
  view_.blockCols = view_.rowOffsets + lines + 1;
  view_.tileIds = view_.blockCols + blocks;
  view_.tiles = reinterpret_cast<const std::uint8_t *>(view_.tileIds + blocks);
  require(view_.rowOffsets[0] == 0 && view_.numBlocks() == blocks &&
              std::is_sorted(view_.rowOffsets, view_.blockCols),
          "its row offsets are wrong");
  require(allWithin(view_.blockCols, blocks, 0, view_.gridCols()), "a column is out of range");
  require(allWithin(view_.tileIds, blocks, kFullTile, view_.numTiles), "a tile id is out of range");
}

Layout Layout::fromBlockMask(const BlockMask &mask) {
  detail::checkBlockMask(mask);
  std::vector<int32_t> offsets{0}, cols;
  for (int64_t row = 0; row < mask.blockRows; ++row) {
    for (int64_t col = 0; col < mask.blockCols; ++col)
      if (mask.sparsity[row * mask.blockCols + col])
        cols.push_back(col);
    offsets.push_back(cols.size());
  }

  MaskTiles triangle;
  if (mask.subBlockMask != SubBlockMask::None)
    triangle = createMaskTiles(mask.blockHeight, mask.blockWidth, mask.blockRows, mask.blockCols,
                               mask.sparsity.data(), mask.subBlockMask, mask.groups);
  std::vector<int32_t> tileIds(cols.size(), kFullTile);
  for (std::size_t n = 0; n < triangle.diagBlocks.size(); ++n)
    tileIds[triangle.diagBlocks[n]] = triangle.tileIndex[n];
  const std::size_t elements = mask.blockHeight * mask.blockWidth, tileWords = (elements + 31) / 32;
  const std::size_t tiles = triangle.tiles.size() / elements;
  std::vector<int32_t> pool(tiles * tileWords);
  for (std::size_t n = 0; n < triangle.tiles.size(); ++n) {
    const std::size_t bit = n % elements;
    pool[n / elements * tileWords + bit / 32] |= std::uint32_t(triangle.tiles[n]) << bit % 32;
  }

  std::vector<int32_t> words(HeaderSize);
  words[Version] = kVersion;
  words[Rows] = mask.blockRows / mask.groups * mask.blockHeight;
  words[Cols] = mask.blockCols * mask.blockWidth;
  words[Height] = mask.blockHeight, words[Width] = mask.blockWidth;
  words[Groups] = mask.groups, words[Grouped] = mask.groups > 1;
  words[Blocks] = cols.size(), words[Tiles] = tiles;
  for (const auto *part : {&offsets, &cols, &tileIds, &pool})
    words.insert(words.end(), part->begin(), part->end());
  return Layout(std::move(words));
}

} // namespace popsparse_py
