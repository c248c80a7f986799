#include "builder.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include <poplin/Convolution.hpp>
#include <poplin/MatMul.hpp>
#include <popops/Cast.hpp>
#include <popops/ElementWise.hpp>
#include <poputil/TileMapping.hpp>

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using std::size_t;
namespace pe = popops::expr;

constexpr size_t kMemoryPerDefaultBound = 4;
constexpr unsigned short kHalfMinusInfinity = 0xFC00; // its IEEE bits
// What PopLibs' planner takes by default, and the least that we ask it to make do with.
constexpr double kMostProportion = 0.6, kLeastProportion = 0.01;

size_t memoryOf(const poplar::Graph &graph) {
  return size_t(graph.getTarget().getNumTiles()) * graph.getTarget().getBytesPerTile();
}

} // namespace

Tensor gather(const Tensor &tensor, const Indices &indices) {
  // Neighbours share a slice, as Poplar's compile time follows the number of views.
  Tensors runs;
  for (size_t first = 0, end = 1; first < indices.size(); ++end)
    if (end == indices.size() || indices[end] != indices[end - 1] + 1) {
      runs.push_back(tensor.slice(indices[first], indices[end - 1] + 1, 0));
      first = end;
    }
  return poplar::concat(runs, 0);
}

Builder::Builder(poplar::Graph &graph, poplar::program::Sequence &prog, const Options &options,
                 const poplar::DebugContext &debug)
    : graph(graph), prog(prog), debug(debug),
      bound(options.maxTemporaryBytes ? options.maxTemporaryBytes
                                      : memoryOf(graph) / kMemoryPerDefaultBound),
      ownCache_(options.planningCache ? nullptr : std::make_shared<poplin::PlanningCache>()),
      cache_(options.planningCache ? options.planningCache : ownCache_.get()) {
  const double proportion =
      std::clamp(double(bound) / memoryOf(graph), kLeastProportion, kMostProportion);
  matMulOptions_.set("availableMemoryProportion", std::to_string(proportion));
  for (const auto &option : options.matMulOptions)
    matMulOptions_.set(option.first, option.second);
}

Builder::Builder(const Builder &other, poplar::program::Sequence &prog, size_t bound)
    : graph(other.graph), prog(prog), debug(other.debug), bound(bound),
      matMulOptions_(other.matMulOptions_), ownCache_(other.ownCache_), cache_(other.cache_) {}

Tensor Builder::variable(const poplar::Type &type, const Shape &shape) const {
  const Tensor tensor = graph.addVariable(type, shape, debug);
  poputil::mapTensorLinearly(graph, tensor);
  // Poplar keeps a variable that several steps write alive for the whole program, unless told.
  prog.add(poplar::program::WriteUndef(tensor, debug));
  return tensor;
}

Tensor Builder::constant(const poplar::Type &type, const Shape &shape, float value) const {
  Tensor tensor = graph.addConstant(type, Shape(shape.size(), 1), value, debug);
  poputil::mapTensorLinearly(graph, tensor);
  for (unsigned axis = 0; axis < shape.size(); ++axis)
    tensor = tensor.broadcast(shape[axis], axis);
  return tensor;
}

Tensor Builder::scalar(float value) const { return constant(poplar::FLOAT, {}, value); }

Tensor Builder::strips(Tensor dense, size_t size) const {
  const size_t batch = dense.dim(0), groups = dense.dim(1), n = dense.dim(3);
  if (const size_t excess = dense.dim(2) % size)
    dense = poplar::concat(dense,
                           constant(dense.elementType(), {batch, groups, size - excess, n}, 0), 2);
  return dense.reshape({batch, groups * dense.dim(2) / size, size, n});
}

Tensor joinStrips(const Tensor &strips, size_t groups, size_t rows) {
  const size_t padded = strips.dim(1) / groups * strips.dim(2);
  return strips.reshape({strips.dim(0), groups, padded, strips.dim(3)}).slice(0, rows, 2);
}

void Builder::copy(const Tensor &from, const Tensor &to) const {
  prog.add(poplar::program::Copy(from, to, false, debug));
}

void Builder::fill(const Tensor &tensor, float value) const {
  copy(constant(tensor.elementType(), tensor.shape(), value), tensor);
}

Tensor Builder::cast(const Tensor &tensor, const poplar::Type &type) const {
  return tensor.elementType() == type ? tensor : popops::cast(graph, tensor, type, prog, debug);
}

Tensor Builder::widen(const Tensor &tensor) const {
  const Tensor wide = cast(tensor, poplar::FLOAT);
  if (tensor.elementType() == poplar::HALF) {
    const Tensor isMinusInfinity = map(pe::Equal(pe::_1, pe::Const(kHalfMinusInfinity)),
                                       {tensor.reinterpret(poplar::UNSIGNED_SHORT)});
    mapInPlace(pe::Select(pe::Const(-std::numeric_limits<float>::infinity()), pe::_1, pe::_2),
               {wide, isMinusInfinity});
  }
  return wide;
}

Tensor Builder::map(const pe::Expr &expression, const Tensors &operands) const {
  return popops::map(graph, expression, operands, prog, debug);
}

void Builder::mapInPlace(const pe::Expr &expression, const Tensors &operands) const {
  popops::mapInPlace(graph, expression, operands, prog, debug);
}

void Builder::fillMasked(const Tensor &tensor, const Tensor &kept, float fill) const {
  if (kept.valid())
    mapInPlace(pe::Select(pe::_1, pe::Const(fill), pe::_2), {tensor, kept});
}

Tensor Builder::reduce(const Tensor &tensor, const Shape &dims, popops::Operation operation) const {
  Shape shape = tensor.shape();
  for (const size_t dim : dims)
    shape[dim] = 1;
  const poplar::Type type = tensor.elementType() == poplar::BOOL ? poplar::BOOL : poplar::FLOAT;
  return popops::reduce(graph, tensor, type, dims, operation, prog, debug).reshape(shape);
}

Tensor Builder::multiply(const Tensor &a, const Tensor &b, const poplar::Type &type) const {
  return poplin::matMulGrouped(graph, a, b, prog, type, debug, matMulOptions_, cache_);
}

Tensor Builder::leftOperand(const GroupedProduct &p) const {
  return poplin::createMatMulGroupedInputLHS(graph, p.type, p.resultType, {p.groups, p.m, p.k},
                                             {p.groups, p.k, p.n}, debug, matMulOptions_, cache_);
}

Tensor Builder::rightOperand(const GroupedProduct &p) const {
  return poplin::createMatMulGroupedInputRHS(graph, p.type, p.resultType, {p.groups, p.m, p.k},
                                             {p.groups, p.k, p.n}, debug, matMulOptions_, cache_);
}

} // namespace popsparse_py::detail
