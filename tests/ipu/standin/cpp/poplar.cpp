#include "poplar.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

using std::size_t;

namespace standin {

void require(bool condition, const std::string &fault) {
  if (!condition)
    throw std::runtime_error(fault);
}

float rounded(float value, poplar::Type type) {
  if (type != poplar::HALF || !std::isfinite(value) || value == 0)
    return value;
  const int lastPlace = std::max(std::ilogb(value), -14) - 10;
  const float nearest = std::ldexp(std::nearbyint(std::ldexp(value, -lastPlace)), lastPlace);
  return std::fabs(nearest) > 65504 ? value * INFINITY : nearest;
}

size_t product(const Shape &shape, size_t first) {
  size_t result = 1;
  for (size_t axis = first; axis < shape.size(); ++axis)
    result *= shape[axis];
  return result;
}

std::map<std::string, size_t> &counters() {
  static std::map<std::string, size_t> counts;
  return counts;
}

} // namespace standin

namespace poplar {

using namespace standin;

Tensor::Tensor(Type type, Shape shape, Cells cells)
    : type_(type), shape_(std::move(shape)), cells_(std::make_shared<Cells>(std::move(cells))) {}

const Cells &Tensor::cells() const {
  require(cells_ != nullptr, "an invalid tensor was used");
  return *cells_;
}

Tensor Tensor::reshape(const Shape &shape) const {
  require(product(shape) == cells().size(), "reshape changes the number of elements");
  Tensor result = *this;
  result.shape_ = shape;
  return result;
}

Tensor Tensor::dimShuffle(const std::vector<unsigned> &order) const {
  std::vector<unsigned> sorted = order;
  std::sort(sorted.begin(), sorted.end());
  require(order.size() == shape_.size() && sorted.back() + 1 == order.size() &&
              std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(),
          "dimShuffle needs a permutation of the dimensions");
  Shape shape, offsets{0};
  for (const unsigned axis : order) {
    const size_t size = dim(axis), stride = product(shape_, axis + 1);
    Shape longer(offsets.size() * size);
    for (size_t n = 0; n < longer.size(); ++n)
      longer[n] = offsets[n / size] + n % size * stride;
    offsets = std::move(longer);
    shape.push_back(size);
  }
  Cells picked(offsets.size());
  std::transform(offsets.begin(), offsets.end(), picked.begin(),
                 [&all = cells()](size_t offset) { return all[offset]; });
  return {type_, shape, std::move(picked)};
}

Tensor Tensor::slice(size_t begin, size_t end, unsigned axis) const {
  require(begin <= end && end <= dim(axis), "slice is out of range");
  const size_t inner = product(shape_, axis + 1);
  Cells picked;
  for (auto row = cells().begin(); row != cells().end(); row += dim(axis) * inner)
    picked.insert(picked.end(), row + begin * inner, row + end * inner);
  Shape shape = shape_;
  shape[axis] = end - begin;
  return {type_, shape, std::move(picked)};
}

Tensor Tensor::broadcast(unsigned count, unsigned axis) const {
  return concat(std::vector<Tensor>(count, *this), axis);
}

bool Tensor::isParallelWriteable() const {
  Cells sorted = cells();
  std::sort(sorted.begin(), sorted.end());
  return std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end() &&
         std::none_of(sorted.begin(), sorted.end(),
                      [](const Cell *cell) { return cell->role == Role::Constant; });
}

Tensor concat(const std::vector<Tensor> &parts, unsigned axis) {
  require(!parts.empty(), "concat of no tensors");
  Shape shape = parts[0].shape();
  size_t length = 0;
  for (const Tensor &part : parts) {
    length += shape.at(axis) = part.dim(axis);
    require(part.shape() == shape, "concat of mismatched shapes");
    require(part.elementType() == parts[0].elementType(), "concat of mismatched types");
  }
  shape[axis] = length;
  const size_t inner = product(shape, axis + 1), total = product(shape);
  Cells cells;
  cells.reserve(total);
  for (size_t outer = 0; cells.size() < total; ++outer)
    for (const Tensor &part : parts) {
      const auto first = part.cells().begin() + outer * part.dim(axis) * inner;
      cells.insert(cells.end(), first, first + part.dim(axis) * inner);
    }
  return {parts[0].elementType(), shape, std::move(cells)};
}

Tensor concat(const Tensor &first, const Tensor &second, unsigned axis) {
  return concat({first, second}, axis);
}

Tensor Graph::addVariable(const Type &type, const Shape &shape, const DebugContext &) {
  Cells cells;
  for (Cell &cell : storage_.emplace_back(product(shape), Cell{NAN, Role::Variable, false}))
    cells.push_back(&cell);
  return {type, shape, std::move(cells)};
}

Tensor Graph::addConstant(const Type &type, const Shape &shape, const float *values,
                          const DebugContext &) {
  const Tensor tensor = addVariable(type, shape);
  for (Cell *cell : tensor.cells())
    *cell = {rounded(*values++, type), Role::Constant, false};
  ++counters()[type == BOOL ? "bool constants" : "float constants"];
  return tensor;
}

Tensor Graph::addConstant(const Type &type, const Shape &shape, float value, const DebugContext &) {
  return addConstant(type, shape, std::vector<float>(product(shape), value).data());
}

Tensor Graph::addConstant(const Type &type, const Shape &shape, const bool *values,
                          const DebugContext &) {
  return addConstant(type, shape, std::vector<float>(values, values + product(shape)).data());
}

void Graph::requireMapped() const {
  for (const auto &cells : storage_)
    require(std::all_of(cells.begin(), cells.end(), [](const Cell &cell) { return cell.mapped; }),
            "a tensor has no tile mapping");
}

namespace program {

Copy::Copy(const Tensor &from, const Tensor &to, bool, const DebugContext &)
    : Program([from, to] {
        auto target = to.cells().begin();
        for (const Cell *cell : from.cells())
          (*target++)->value = cell->value;
      }) {
  require(from.shape() == to.shape(), "copy between mismatched shapes");
  require(from.elementType() == to.elementType(), "copy between mismatched types");
  require(to.isParallelWriteable(), "copy to a constant or to a repeated element");
  require(std::none_of(to.cells().begin(), to.cells().end(),
                       [](const Cell *cell) { return cell->role == Role::Input; }),
          "an op writes to its input");
}

WriteUndef::WriteUndef(const Tensor &tensor, const DebugContext &)
    : Program([tensor] {
        for (Cell *cell : tensor.cells())
          cell->value = NAN;
      }) {
  counters()["undefined elements"] += tensor.cells().size();
}

void Sequence::run() const {
  for (const Program &step : steps_)
    step();
}

} // namespace program
} // namespace poplar
