// The operands of one attention head, and its dropout.
#pragma once

#include "../common/matrix.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> POPSPARSE_INLINE T element(const Tensor &tensor, Index offset) {
  return static_cast<const T *>(tensor.data)[offset];
}

struct Head {
  Head(const Attention &problem, Index batch, Index head)
      : problem(problem), batch(batch), head(head),
        keyHead(head / (problem.q.size[1] / problem.k.size[1])), dim(problem.q.size[3]),
        valueDim(problem.v.size[3]) {}

  const Attention &problem;
  Index batch, head, keyHead, dim, valueDim;

  /// The n-th head after this one, which must share its keys.
  Head sibling(Index n) const {
    Head other = *this;
    other.head += n;
    return other;
  }

  /// From `query` on, of a tensor with a row for each query.
  Matrix rows(const Tensor &tensor, Index query) const {
    return matrixOf(tensor, batch, head).at(query, 0);
  }
  Matrix keys() const { return matrixOf(problem.k, batch, keyHead); }
  Matrix values() const { return matrixOf(problem.v, batch, keyHead); }

  bool isMasked(Index key) const {
    return problem.keyMask.data && !ofToken<std::uint8_t>(problem.keyMask, key);
  }
  /// Without segments, every token is in segment 0.
  std::int64_t querySegment(Index query) const { return segment(problem.qSegments, query); }
  std::int64_t keySegment(Index key) const { return segment(problem.kSegments, key); }

  /// The first key's position minus the first query's.
  Index distance() const {
    // Offsets within their limit are left as they are, and no sum of others can overflow.
    const auto bounded = [](Index x) { return clamped(x, -(Index(1) << 61), Index(1) << 61); };
    const Tensor &own = problem.distances;
    return bounded(problem.distance) +
           (own.data ? bounded(element<std::int64_t>(own, batch * own.stride[3])) : 0);
  }

private:
  template <class Element> Element ofToken(const Tensor &tensor, Index token) const {
    return element<Element>(tensor, batch * tensor.stride[2] + token * tensor.stride[3]);
  }
  std::int64_t segment(const Tensor &ids, Index token) const {
    return ids.data ? ofToken<std::int64_t>(ids, token) : 0;
  }
};

/// Decides each weight by a hash of its place, so the backward pass needs no stored mask.
template <class T> class Dropout {
public:
  explicit Dropout(const Attention &problem)
      : active(problem.dropout > 0), problem_(problem),
        threshold_(std::int32_t(lesser(Index(problem.dropout * 0x1p31), 0x7fffffff))),
        scale_(problem.dropout < 1 ? T(1 / (1 - problem.dropout)) : 0) {}

  const bool active;

  std::uint32_t queryCode(const Head &head, Index query) const {
    const Index *size = problem_.q.size;
    return code(2 * ((head.batch * size[1] + head.head) * size[2] + query));
  }
  std::uint32_t keyCode(Index key) const { return code(2 * key + 1); }

  /// 0, or 1 / (1 - p).
  POPSPARSE_INLINE T factor(std::uint32_t queryCode, std::uint32_t keyCode) const {
    std::uint32_t x = queryCode + keyCode;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return std::int32_t(x >> 1) >= threshold_ ? scale_ : 0;
  }

private:
  std::uint32_t code(std::uint64_t n) const {
    std::uint64_t x = problem_.seed + n * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return std::uint32_t(x >> 32);
  }

  const Attention &problem_;
  const std::int32_t threshold_;
  const T scale_;
};

} // namespace
} // namespace popsparse_py::cpu
