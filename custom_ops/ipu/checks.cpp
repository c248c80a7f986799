#include "checks.hpp"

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

poplar::Type floatType(const std::vector<poplar::Tensor> &operands) {
  const poplar::Type type = operands.front().elementType();
  for (const poplar::Tensor &operand : operands)
    if (operand.elementType() != type || (type != poplar::HALF && type != poplar::FLOAT))
      throw std::invalid_argument("the operands must be all half or all float");
  return type;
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
