// The one place where products become scores. Every kernel, forward and backward, goes through it.
#pragma once

#include "head.hpp"

namespace popsparse_py::cpu {
namespace {

/// One head's row of `relative_bias`, whose slots are the distances from -reach to reach.
template <class T> class RelativeBias {
public:
  explicit RelativeBias(const Head &head)
      : table_(head.problem.relativeBias), row_(head.head * table_.stride[2]),
        reach_(table_.size[3] / 2), distance_(head.distance()) {}

  Index slot(Index key, Index query) const {
    return reach_ + clamped(distance_ + key - query, -reach_, reach_);
  }
  T operator[](Index slot) const { return element<T>(table_, row_ + slot * table_.stride[3]); }

private:
  const Tensor &table_;
  const Index row_, reach_, distance_;
};

/// score = softcap * tanh(product / softcap) + relative bias + bias, for a scaled product.
template <class T> class Scoring {
public:
  explicit Scoring(const Attention &problem)
      : hasCap(problem.softcap > 0), hasRelative(problem.relativeBias.data),
        hasBias(problem.bias.data), cap_(T(problem.softcap)),
        inverseCap_(hasCap ? T(1 / problem.softcap) : 0) {}

  const bool hasCap, hasRelative, hasBias;

  bool isPlain() const { return !hasCap && !hasRelative && !hasBias; }

  /// One vector, in place. With a cap, `slope` receives the derivative by the product.
  ///
  /// A forward pass and its backward pass must share one compiled copy of this. Two copies could
  /// round differently, and large scores would then give weights that do not sum to 1.
  POPSPARSE_INLINE void apply(T *product, const T *relative, const T *bias, T *slope) const {
    Vec<T> score = load(product);
    if (hasCap) {
      const Vec<T> squashed = hyperbolicTangent<T>(score * inverseCap_);
      store(slope, 1 - squashed * squashed);
      score = squashed * cap_;
    }
    if (hasRelative)
      score += load(relative);
    if (hasBias)
      score += load(bias);
    store(product, score);
  }

private:
  const T cap_, inverseCap_;
};

} // namespace
} // namespace popsparse_py::cpu
