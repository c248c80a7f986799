#include "storage.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using std::size_t;

// How many of the first `most` elements are neighbours in memory.
size_t leadingRun(const Tensor &tensor, size_t most) {
  const Tensor flat = tensor.flatten();
  size_t least = 1;
  while (least < most) {
    const size_t middle = (least + most + 1) / 2;
    if (flat.slice(0, middle, 0).isContiguous())
      least = middle;
    else
      most = middle - 1;
  }
  return least;
}

} // namespace

Storage::Storage(const Tensor &table) {
  const size_t across = leadingRun(table, table.dim(3));
  const size_t down = leadingRun(transposed(table), table.dim(2));
  isTransposed_ = down > across;
  outer_ = table.dim(isTransposed_ ? 3 : 2), inner_ = table.dim(isTransposed_ ? 2 : 3);
  const size_t run = isTransposed_ ? down : across;
  grain_ = run > 1 && inner_ % run == 0 ? run : inner_;
}

Storage Storage::forProducts(const Builder &builder, const poplar::Type &type) const {
  Storage storage = *this;
  const size_t grain = kGrainBytes / builder.bytesOf(type);
  storage.grain_ = inner_ % grain ? inner_ : grain;
  return storage;
}

Tensor Storage::flattened(const Tensor &table) const {
  const size_t samples = table.dim(0), rows = table.dim(1);
  return (isTransposed_ ? transposed(table) : table)
      .reshape({samples * rows, outer_, inner_ / grain_, grain_})
      .dimShuffle({0, 2, 1, 3})
      .reshape({samples, rows, outer_ * inner_});
}

Tensor Storage::restored(const Tensor &flat, size_t samples, size_t rows) const {
  const Tensor table = flat.reshape({samples * rows, inner_ / grain_, outer_, grain_})
                           .dimShuffle({0, 2, 1, 3})
                           .reshape({samples, rows, outer_, inner_});
  return isTransposed_ ? transposed(table) : table;
}

size_t Storage::runOf(const Tensor &table) const {
  return leadingRun(flattened(table), outer_ * inner_);
}

size_t pieceBytesOf(const Builder &builder, const Tensor &table) {
  return Storage(table).runOf(table) * builder.bytesOf(table.elementType());
}

} // namespace popsparse_py::detail
