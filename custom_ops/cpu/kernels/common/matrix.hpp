// Strided matrices of any float type, and copies between them and scratch memory. Past these
// copies, the arithmetic sees only packed float or double.
#pragma once

#include "../simd/halves.hpp"

namespace popsparse_py::cpu {
namespace {

struct Matrix {
  void *data;
  DType dtype;
  Index offset, rowStride, colStride;

  Matrix at(Index row, Index col) const {
    return {data, dtype, offset + row * rowStride + col * colStride, rowStride, colStride};
  }
  Matrix transposed() const { return {data, dtype, offset, colStride, rowStride}; }
};

inline Matrix matrixOf(const Tensor &tensor, Index first, Index second) {
  const Index *stride = tensor.stride;
  return {tensor.data, tensor.dtype, first * stride[0] + second * stride[1], stride[2], stride[3]};
}

template <class T> constexpr DType kDType = sizeof(T) == 4 ? DType::Float32 : DType::Float64;

/// Calls `f` with a typed pointer to the first element, for arithmetic in T.
template <class T, class F> POPSPARSE_INLINE void withElements(const Matrix &matrix, const F &f) {
  if constexpr (std::is_same_v<T, float>) {
    if (matrix.dtype == DType::Float16)
      return f(static_cast<Float16 *>(matrix.data) + matrix.offset);
    if (matrix.dtype == DType::BFloat16)
      return f(static_cast<BFloat16 *>(matrix.data) + matrix.offset);
  }
  f(static_cast<T *>(matrix.data) + matrix.offset);
}

template <class T, class From, class To>
POPSPARSE_INLINE void copyRun(const From *from, To *to, Index count) {
  Index n = 0;
  for (; n + kLanes<T> <= count; n += kLanes<T>)
    store(to + n, load(from + n));
  for (; kLanes<T> > 4 && n + 4 <= count; n += 4) {
    copyFour(from + n, to + n);
    asm("");
  }
  for (; n < count; ++n) {
    copyOne(from + n, to + n);
    asm(""); // a short tail is not worth the compiler's own vector loop, or a call of memcpy
  }
}

/// to[c * toStride + r] = from[r * fromStride + c]
template <class T, class From, class To>
void copyTransposed(const From *from, Index fromStride, To *to, Index toStride, Index rows,
                    Index cols) {
  constexpr int lanes = kLanes<T>;
  const Index wholeRows = rows / lanes * lanes, wholeCols = cols / lanes * lanes;
  const auto copySquare = [=](Index r, Index c) __attribute__((always_inline)) {
    Vec<T> square[lanes];
    POPSPARSE_UNROLL
    for (int n = 0; n < lanes; ++n)
      square[n] = load(from + (r + n) * fromStride + c);
    transpose<T>(square);
    POPSPARSE_UNROLL
    for (int n = 0; n < lanes; ++n)
      store(to + (c + n) * toStride + r, square[n]);
  };
  // The side whose rows lie farther apart is taken along its rows. Many such rows at once would
  // evict each other from the cache.
  const bool alongSource = fromStride >= toStride;
  const Index outer = alongSource ? wholeRows : wholeCols;
  const Index inner = alongSource ? wholeCols : wholeRows;
  for (Index m = 0; m < outer; m += lanes)
    for (Index n = 0; n < inner; n += lanes)
      copySquare(alongSource ? m : n, alongSource ? n : m);
  for (Index r = wholeCols == cols ? wholeRows : 0; r < rows; ++r)
    for (Index c = r < wholeRows ? wholeCols : 0; c < cols; ++c)
      copyOne(from + r * fromStride + c, to + c * toStride + r);
}

template <class T, class From, class To>
POPSPARSE_INLINE void copyMatrix(const From *from, Index fromRow, Index fromCol, To *to,
                                 Index toRow, Index toCol, Index rows, Index cols) {
  if (fromCol == 1 && toCol == 1) {
    for (Index r = 0; r < rows; ++r)
      copyRun<T>(from + r * fromRow, to + r * toRow, cols);
  } else if (fromRow == 1 && toCol == 1) {
    copyTransposed<T>(from, fromCol, to, toRow, cols, rows);
  } else if (fromCol == 1 && toRow == 1) {
    copyTransposed<T>(from, fromRow, to, toCol, rows, cols);
  } else {
    for (Index r = 0; r < rows; ++r)
      for (Index c = 0; c < cols; ++c)
        copyOne(from + r * fromRow + c * fromCol, to + r * toRow + c * toCol);
  }
}

/// Copies into scratch, and fills each row with zeros up to `paddedCols`.
template <class T>
void pack(const Matrix &from, Index rows, Index cols, T *to, Index stride, Index paddedCols = 0) {
  for (Index r = 0; r < rows && cols < paddedCols; ++r)
    zero(to + r * stride + cols, paddedCols - cols);
  withElements<T>(from, [&](const auto *source) {
    copyMatrix<T>(source, from.rowStride, from.colStride, to, stride, 1, rows, cols);
  });
}

template <class T>
void unpack(const T *from, Index stride, Index rows, Index cols, const Matrix &to) {
  withElements<T>(to, [&](auto *target) {
    copyMatrix<T>(from, stride, 1, target, to.rowStride, to.colStride, rows, cols);
  });
}

template <class T, class From> POPSPARSE_INLINE T loadOne(const From *from) {
  T x;
  copyOne(from, &x);
  return x;
}

template <class T> bool allFinite(const Matrix &matrix, Index rows, Index cols) {
  if (matrix.colStride == 1 && matrix.rowStride == cols)
    cols *= rows, rows = 1;
  IntVec<T> found = {}; // x - x is 0 if x is finite, and NaN otherwise
  bool isFinite = true;
  withElements<T>(matrix, [&](const auto *row) {
    for (Index r = 0; r < rows; ++r, row += matrix.rowStride) {
      Index n = 0;
      for (; matrix.colStride == 1 && n + kLanes<T> <= cols; n += kLanes<T>)
        found |= bitCast<IntVec<T>>(load(row + n) - load(row + n));
      for (; n < cols; ++n)
        isFinite &= __builtin_isfinite(loadOne<T>(row + n * matrix.colStride)) != 0;
    }
  });
  return isFinite && !laneMask<T>(found != 0);
}

/// `count` bits, at most 64, from bit `first` of a packed tile.
inline std::uint64_t readBits(const std::uint8_t *tile, Index first, Index count) {
  const std::uint8_t *bytes = tile + first / 8;
  const int skip = first % 8;
  std::uint64_t bits = 0;
  if (skip == 0 && count == 64) {
    std::memcpy(&bits, bytes, 8);
    return bits;
  }
  bits = bytes[0] >> skip;
  for (int done = 8 - skip; done < count; done += 8)
    bits |= std::uint64_t(*++bytes) << done;
  return count == 64 ? bits : bits & ((std::uint64_t(1) << count) - 1);
}

/// Writes `fill` over the masked ones among `count` values that start at bit `first` of `tile`.
template <class T>
void fillMasked(const std::uint8_t *tile, Index first, Index bitStride, T *values, Index count,
                T fill) {
  Index n = 0;
  for (; bitStride == 1 && n + kLanes<T> <= count; n += kLanes<T>)
    store(values + n, keepLanes(readBits(tile, first + n, kLanes<T>), load(values + n), fill));
  for (; n < count; ++n) {
    const Index bit = first + n * bitStride;
    values[n] = tile[bit / 8] >> (bit % 8) & 1 ? values[n] : fill;
  }
}

} // namespace
} // namespace popsparse_py::cpu
