// A layout from NumPy arrays, checked once so that the kernels can follow its numbers.
#pragma once

#include "../problems.hpp"

#include <pybind11/numpy.h>

#include <algorithm>
#include <string>
#include <vector>

namespace popsparse_py::cpu {

namespace py = pybind11;

template <class T> using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

/// Keeps its arrays alive, and makes them read-only.
class OwnedLayout : public Layout {
public:
  OwnedLayout(Index rowCount, Index colCount, Index height, Index width, Index groupCount,
              Index sampleCount, const Array<std::int32_t> &offsets,
              const Array<std::int32_t> &columns, const Array<std::int32_t> &ids,
              const Array<std::uint8_t> &pool) {
    require(std::min({rowCount, colCount, height - 1, width - 1, groupCount - 1}) >= 0 &&
                std::max({rowCount, colCount, height, width, groupCount}) <= INT32_MAX &&
                height * width <= INT32_MAX && sampleCount > 0 && groupCount % sampleCount == 0,
            "its sizes are impossible");
    rows = rowCount, cols = colCount, blockHeight = height, blockWidth = width;
    groups = groupCount, samples = sampleCount;
    requireCompressed(offsets, columns, groups * gridRows(), gridCols());
    numTiles = pool.size() / tileBytes();
    require(ids.size() == columns.size() && allWithin(ids, kFullTile, numTiles),
            "a block has no tile");
    rowOffsets = keep(offsets), blockCols = keep(columns), tileIds = keep(ids), tiles = keep(pool);
  }

  OwnedLayout withColumns(const Array<std::int32_t> &offsets, const Array<std::int32_t> &rowIds,
                          const Array<std::int32_t> &order) const {
    requireCompressed(offsets, rowIds, groups * gridCols(), gridRows());
    require(rowIds.size() == numBlocks() && order.size() == numBlocks() &&
                allWithin(order, 0, numBlocks()),
            "its columns list other blocks than its rows");
    OwnedLayout result = *this;
    result.colOffsets = result.keep(offsets);
    result.blockRows = result.keep(rowIds);
    result.storageOrder = result.keep(order);
    return result;
  }

  OwnedLayout forAttention(const Array<std::uint8_t> &pool, bool isScattered) const {
    require(pool.size() == numTiles * tileBytes(), "its two pools differ in size");
    OwnedLayout result = *this;
    result.transposedTiles = result.keep(pool);
    result.scattered = isScattered;
    return result;
  }

  static void require(bool condition, const char *fault) {
    if (!condition)
      throw py::value_error(std::string("the cpu kernels cannot use this layout: ") + fault);
  }

private:
  static bool allWithin(const Array<std::int32_t> &numbers, Index low, Index end) {
    return std::all_of(numbers.data(), numbers.data() + numbers.size(),
                       [&](std::int32_t number) { return low <= number && number < end; });
  }

  /// `lines` runs of rising `places`, each below `end`.
  static void requireCompressed(const Array<std::int32_t> &offsets,
                                const Array<std::int32_t> &places, Index lines, Index end) {
    const std::int32_t *offset = offsets.data(), *place = places.data();
    require(offsets.size() == lines + 1 && offset[0] == 0 && offset[lines] == places.size() &&
                std::is_sorted(offset, offset + lines + 1),
            "its offsets are wrong");
    require(allWithin(places, 0, end), "a block lies outside it");
    for (Index line = 0; line < lines; ++line)
      for (Index n = offset[line] + 1; n < offset[line + 1]; ++n)
        require(place[n - 1] < place[n], "its blocks are out of order");
  }

  template <class T> const T *keep(const Array<T> &array) {
    array.attr("setflags")(false);
    arrays_.push_back(array);
    return array.data();
  }

  std::vector<py::object> arrays_;
};

} // namespace popsparse_py::cpu
