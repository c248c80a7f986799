#include "dropout.hpp"

#include <cmath>

#include <popops/Encoding.hpp>

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
namespace pe = popops::expr;

// The rounds of MurmurHash3's finalizer, as in the CPU's dropout.
void mix(const Builder &build, const Tensor &x) {
  for (const auto &[shift, factor] : {std::pair(16u, 0x85EBCA6Bu), std::pair(13u, 0xC2B2AE35u)})
    build.mapInPlace(
        pe::Mul(pe::BitwiseXor(pe::_1, pe::Shr(pe::_1, pe::Const(shift))), pe::Const(factor)), {x});
}

} // namespace

Dropout::Dropout(const Builder &builder, const Attention &inputs) {
  const std::size_t batch = inputs.q.dim(0), heads = inputs.q.dim(1), rows = inputs.q.dim(2);
  const std::size_t queries = batch * heads * rows, columns = inputs.k.dim(2);
  const Tensor seed = builder.cast(inputs.seed, poplar::UNSIGNED_INT);
  const Tensors words{seed.slice(0, 1, 0), seed.slice(1, 2, 0)};
  const Tensor codes = builder.variable(poplar::UNSIGNED_INT, {queries + batch * columns});
  popops::iota(builder.graph, codes, 0u, builder.prog, builder.debug);
  for (const Tensor &word : words) {
    builder.mapInPlace(pe::Add(pe::_1, pe::_2), {codes, word});
    mix(builder, codes);
  }
  queryCodes = codes.slice(0, queries, 0).reshape({batch, heads, rows});
  keyCodes = codes.slice(queries, codes.dim(0), 0).reshape({batch, columns});

  const double rate = inputs.dropout;
  const Tensor isOn = builder.map(pe::Gt(pe::BitwiseOr(pe::_1, pe::_2), pe::Const(0u)), words);
  threshold_ = builder.map(
      pe::Mul(pe::Cast(pe::_1, poplar::UNSIGNED_INT), pe::Const(unsigned(std::ldexp(rate, 32)))),
      {isOn});
  factor_ = builder.map(pe::Add(pe::Mul(pe::Cast(pe::_1, poplar::FLOAT), pe::_2), pe::Const(1.0f)),
                        {isOn, builder.scalar(rate / (1 - rate)).reshape({1})});
}

Tensor Dropout::factors(const Builder &build, const Tensor &ofQueries, const Tensor &ofKeys) const {
  const Tensor hashes = build.map(pe::Add(pe::_1, pe::_2), {ofQueries, ofKeys});
  mix(build, hashes);
  return build.map(pe::Mul(pe::Cast(pe::Gte(pe::_1, pe::_2), poplar::FLOAT), pe::_3),
                   {hashes, threshold_, factor_});
}

} // namespace popsparse_py::detail
