// Scoring, masking and dropout for one query against a chunk whose keys lie in the lanes.
#pragma once

#include "grad_sums.hpp"
#include "key_list.hpp"
#include "row_totals.hpp"
#include "score_mods.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kQueryKeys = 32; // of such a chunk

/// Its arrays have an element for each key, and are read and written in whole vectors.
template <class T> class RowScoring {
public:
  explicit RowScoring(const Attention &problem)
      : scoring_(problem), dropout_(problem), scale_(T(problem.scale)),
        isPlain_(scoring_.isPlain()) {}

  /// Whether a score is just the scaled product.
  bool isPlain() const { return isPlain_; }

  /// Turns products into scores, with -inf for the keys that have no bit in `seen`.
  POPSPARSE_INLINE void apply(const KeyChunk &chunk, const Head &head, Index query,
                              std::uint64_t seen, T *scores, T *slopes) {
    const Index length = roundUp(chunk.count, kLanes<T>);
    for (Index n = 0; n < length; n += kLanes<T>)
      store(scores + n, load(scores + n) * scale_);
    if (!isPlain_)
      applyOptions(chunk, head, query, scores, slopes);
    for (Index n = 0; n < length && seen != lowBits(length); n += kLanes<T>)
      store(scores + n, keepLanes(seen >> n, load(scores + n), -kInfinity<T>));
  }

  /// The same for rows that all see the same keys, if `isPlain()`.
  POPSPARSE_INLINE void applyPlainly(const KeyChunk &chunk, std::uint64_t seen,
                                     T (*scores)[kQueryKeys], Index rows) const {
    const T scale = scale_;
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      for (Index m = 0; m < rows; ++m)
        store(scores[m] + n, keepLanes(seen >> n, load(scores[m] + n) * scale, -kInfinity<T>));
  }

  /// Multiplies by dropout's factors, if there is dropout.
  POPSPARSE_INLINE void drop(const KeyChunk &chunk, const Head &head, Index query,
                             T *weights) const {
    if (!dropout_.active)
      return;
    const std::uint32_t code = dropout_.queryCode(head, query);
    for (Index n = 0; n < chunk.count; ++n)
      weights[n] *= dropout_.factor(code, dropout_.keyCode(chunk.keys[n]));
  }

  /// Turns scores into weights, and the weights' gradients into those of the scaled products.
  POPSPARSE_INLINE void differentiate(const KeyChunk &chunk, const Head &head, Index query,
                                      const RowTerms<T> &terms, const T *slopes,
                                      const RelativeSums &relative, T *scores, T *grads) const {
    T factors[kQueryKeys];
    if (dropout_.active) {
      std::fill_n(factors, kQueryKeys, 1);
      drop(chunk, head, query, factors);
    }
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      terms.differentiate(scores + n, grads + n, dropout_.active ? load(factors + n) : splat<T>(1));
    if (!isPlain_)
      undoOptions(chunk, head, query, slopes, relative, grads);
  }

private:
  __attribute__((noinline)) void applyOptions(const KeyChunk &chunk, const Head &head, Index query,
                                              T *scores, T *slopes) {
    if (scoring_.hasBias)
      chunk.packRows<T>(head.rows(head.problem.bias, query).transposed(), 1, bias_, 1);
    if (scoring_.hasRelative) {
      const RelativeBias<T> table(head);
      for (Index n = 0; n < chunk.count; ++n)
        relative_[n] = table[table.slot(chunk.keys[n], query)];
    }
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      scoring_.apply(scores + n, relative_ + n, bias_ + n, slopes + n);
  }

  void undoOptions(const KeyChunk &chunk, const Head &head, Index query, const T *slopes,
                   const RelativeSums &relative, T *grads) const {
    for (Index n = 0; n < chunk.count && head.problem.gradBias.data; ++n)
      addToBias(head, query, chunk.keys[n], grads[n]);
    if (relative.sums) {
      const RelativeBias<T> table(head);
      for (Index n = 0; n < chunk.count; ++n)
        relative.add(table.slot(chunk.keys[n], query), grads[n]);
    }
    for (Index n = 0; n < chunk.count && scoring_.hasCap; n += kLanes<T>)
      store(grads + n, load(grads + n) * load(slopes + n));
  }

  const Scoring<T> scoring_;
  const Dropout<T> dropout_;
  const T scale_;
  const bool isPlain_;
  T bias_[kQueryKeys] = {}, relative_[kQueryKeys] = {};
};

} // namespace
} // namespace popsparse_py::cpu
