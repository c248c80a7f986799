// Dense and fused int8 layers take a chunk of rows at a time, so that what lies between them stays
// in cache.
#pragma once

#include "dot_traits.hpp"

namespace popsparse_py::cpu {
namespace {

inline Tensor rowsOf(Tensor matrix, Range rows) {
  const Index bytes = matrix.dtype == DType::Float32 ? 4 : 2;
  matrix.data = static_cast<char *>(matrix.data) + rows.begin * matrix.stride[2] * bytes;
  matrix.size[2] = rows.size();
  return matrix;
}

inline Tensor floatMatrix(float *data, Index rows, Index cols, Index stride) {
  return {data, DType::Float32, {1, 1, rows, cols}, {0, 0, stride, 1}};
}

/// Calls `task(rows, threads)` for each chunk.
template <class Task> void forEachRowChunk(Index rows, int threads, const Task &task) {
  constexpr Index mostRows = 384; // fewer would not repay the packing of the weights
  const Index chunks = rows <= mostRows ? 1 : roundUp(ceilDiv(rows, mostRows), threads);
  const Index step = roundUp(ceilDiv(rows, chunks), IntTile::kWidth<IntWord>);
  forEachProblem(ceilDiv(rows, step), threads,
                 [&](Index chunk, int ownThreads) { task(piece(chunk, step, rows), ownThreads); });
}

} // namespace
} // namespace popsparse_py::cpu
