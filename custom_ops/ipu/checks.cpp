#include "checks.hpp"

#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

namespace popsparse_py::detail {
namespace {

std::string describe(const Shape &shape) {
  std::string text;
  for (const std::size_t size : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void checkRank(const std::string &name, const Shape &shape) {
  if (shape.size() != 4 || !shape[0] || !shape[2] || !shape[3])
    throw std::invalid_argument(name + " must have four dimensions and not be empty, got shape " +
                                describe(shape));
}

void checkShape(const std::string &name, const Shape &shape, const Shape &wanted) {
  if (shape != wanted)
    throw std::invalid_argument(name + " must have shape " + describe(wanted) +
                                " for this layout, got " + describe(shape));
}

void checkIfValid(const std::string &name, const poplar::Tensor &tensor, const Shape &shape,
                  const poplar::Type &type, const std::string &typeName) {
  if (!tensor.valid())
    return;
  checkShape(name, tensor.shape(), shape);
  if (tensor.elementType() != type)
    throw std::invalid_argument(name + " must be " + typeName);
}

Shape valuesOf(const LayoutView &view, std::size_t batch) {
  return {batch, std::size_t(view.numBlocks()), std::size_t(view.blockHeight),
          std::size_t(view.blockWidth)};
}

} // namespace

Shape valuesShape(const Layout &layout, const Shape &values) {
  checkRank("values", values);
  checkShape("values", values, valuesOf(layout.view(), values[0]));
  return values;
}

Shape sampledShape(const Layout &layout, const Shape &a, const Shape &b) {
  const LayoutView &view = layout.view();
  const std::size_t groups = view.groups, rows = view.rows, cols = view.cols;
  checkRank("a", a);
  checkShape("a", a, {a[0], groups, rows, a[3]});
  checkShape("b", b, {a[0], groups, a[3], cols});
  return valuesOf(view, a[0]);
}

Shape productShape(const Layout &layout, const Shape &values, const Shape &dense, Product product) {
  const LayoutView &view = layout.view();
  const std::size_t batch = valuesShape(layout, values)[0], groups = view.groups;
  const std::size_t rows = product.transpose ? view.cols : view.rows;
  const std::size_t cols = product.transpose ? view.rows : view.cols;
  checkRank("dense", dense);
  if (product.denseFirst) {
    checkShape("dense", dense, {batch, groups, dense[2], rows});
    return {batch, groups, dense[2], cols};
  }
  checkShape("dense", dense, {batch, groups, cols, dense[3]});
  return {batch, groups, rows, dense[3]};
}

Shape attentionShape(const Layout &layout, const Shape &q, const Shape &k, const Shape &v) {
  const std::size_t groups = layout.view().groups, rows = layout.view().rows,
                    cols = layout.view().cols;
  checkRank("q", q);
  checkRank("k", k);
  checkRank("v", v);
  const std::size_t batch = q[0], heads = groups == 1 ? q[1] : groups, keyHeads = k[1];
  checkShape("q", q, {batch, heads, rows, q[3]});
  if (!heads || !keyHeads || heads % keyHeads)
    throw std::invalid_argument("the heads of k must divide the " + std::to_string(heads) +
                                " of q, got " + std::to_string(keyHeads));
  checkShape("k", k, {batch, keyHeads, cols, q[3]});
  checkShape("v", v, {batch, keyHeads, cols, v[3]});
  return {batch, heads, rows, v[3]};
}

poplar::Type floatType(const std::vector<poplar::Tensor> &operands) {
  const poplar::Type type = operands.front().elementType();
  for (const poplar::Tensor &operand : operands)
    if (operand.elementType() != type || (type != poplar::HALF && type != poplar::FLOAT))
      throw std::invalid_argument("the operands must be all half or all float");
  return type;
}

void checkAttention(const Layout &layout, const Attention &inputs) {
  if (!inputs.q.valid() || !inputs.k.valid() || !inputs.v.valid())
    throw std::invalid_argument("attention needs q, k and v");
  attentionShape(layout, inputs.q.shape(), inputs.k.shape(), inputs.v.shape());
  floatType({inputs.q, inputs.k, inputs.v});
  if (!std::isfinite(inputs.scale))
    throw std::invalid_argument("scale must be finite");
  if (inputs.softcap != 0 &&
      !(inputs.softcap > 0 && std::isnormal(inputs.softcap) && std::isnormal(1 / inputs.softcap)))
    throw std::invalid_argument("softcap must be 0, or positive and with a reciprocal in float");
  if (inputs.querySegments.valid() != inputs.keySegments.valid())
    throw std::invalid_argument("querySegments and keySegments must be given together");
  const Shape ofQueries{inputs.q.dim(0), inputs.q.dim(2)}, ofKeys{inputs.q.dim(0), inputs.k.dim(2)};
  checkIfValid("keyMask", inputs.keyMask, ofKeys, poplar::BOOL, "bool");
  checkIfValid("querySegments", inputs.querySegments, ofQueries, poplar::INT, "int");
  checkIfValid("keySegments", inputs.keySegments, ofKeys, poplar::INT, "int");
  if (inputs.selection.valid()) {
    checkRank("selection", inputs.selection.shape());
    checkIfValid("selection", inputs.selection,
                 {inputs.q.dim(0), inputs.q.dim(1), inputs.q.dim(2), inputs.selection.dim(3)},
                 poplar::INT, "int");
    if (inputs.selectionWidth < 1 || inputs.selectionWidth > inputs.k.dim(2))
      throw std::invalid_argument("selectionWidth must be from 1 to the number of keys");
  }
  // The weights that stay are scaled up, and must fit in half.
  if (!(inputs.dropout >= 0 && inputs.dropout <= 0.999f))
    throw std::invalid_argument("dropout must be from 0 to 0.999");
  if (inputs.dropout && !inputs.seed.valid())
    throw std::invalid_argument("dropout needs a seed");
  checkIfValid("seed", inputs.seed, {2}, poplar::INT, "int");
}

void checkAttentionGrad(const Layout &layout, const Attention &inputs, const poplar::Tensor &lse,
                        const poplar::Tensor &gradOut, const poplar::Tensor &gradLse) {
  checkAttention(layout, inputs);
  if (!lse.valid())
    throw std::invalid_argument("the gradient of attention needs lse");
  const std::size_t batch = inputs.q.dim(0), heads = inputs.q.dim(1), rows = inputs.q.dim(2);
  checkIfValid("lse", lse, {batch, heads, rows, 2}, poplar::FLOAT, "float");
  checkIfValid("gradOut", gradOut, {batch, heads, rows, inputs.v.dim(3)}, inputs.q.elementType(),
               "of the type of q");
  checkIfValid("gradLse", gradLse, {batch, heads, rows}, poplar::FLOAT, "float");
}

void checkBlockMask(const BlockMask &mask) {
  constexpr std::int64_t kMaxSide = std::numeric_limits<std::int32_t>::max();
  for (const auto &[block, count] :
       {std::pair(mask.blockHeight, mask.blockRows), std::pair(mask.blockWidth, mask.blockCols)})
    if (block < 1 || count < 1 || count > kMaxSide / block)
      throw std::invalid_argument("a side must have 1 to 2^31 - 1 elements, got " +
                                  std::to_string(count) + " blocks of " + std::to_string(block));
  if (mask.groups < 1 || mask.blockRows % mask.groups)
    throw std::invalid_argument("groups must divide the " + std::to_string(mask.blockRows) +
                                " block rows, got " + std::to_string(mask.groups));
  checkShape("sparsity", {mask.sparsity.size()}, {std::size_t(mask.blockRows * mask.blockCols)});
}

} // namespace popsparse_py::detail
