// The shapes of results, from those of operands. Operands that do not fit the layout throw.
#pragma once

#include "popsparse_py.hpp"

namespace popsparse_py::detail {

using Shape = std::vector<std::size_t>;

Shape valuesShape(const Layout &layout, const Shape &values);
Shape sampledShape(const Layout &layout, const Shape &a, const Shape &b);
Shape productShape(const Layout &layout, const Shape &values, const Shape &dense, Product product);
Shape attentionShape(const Layout &layout, const Shape &q, const Shape &k, const Shape &v);

/// The type that the operands share.
poplar::Type floatType(const std::vector<poplar::Tensor> &operands);

void checkAttention(const Layout &layout, const Attention &inputs);
void checkAttentionGrad(const Layout &layout, const Attention &inputs, const poplar::Tensor &lse,
                        const poplar::Tensor &gradOut, const poplar::Tensor &gradLse);
void checkBlockMask(const BlockMask &mask);

} // namespace popsparse_py::detail
