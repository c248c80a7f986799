// Views. Each can list its cells, to compute, and trace a range to its variables, to be measured.
#include <algorithm>
#include <cmath>
#include <optional>

#include "poplar.hpp"

using std::size_t;

namespace standin {

struct View {
  std::function<Cells()> list;
  std::function<void(Range, const Visitor &)> visit;
  std::vector<Variable *> variables;
  bool isBroadcast = false;
  Variable *whole = nullptr;
  mutable std::optional<Cells> cells = {};
};

namespace {

using Box = std::vector<Range>;

// Cuts a range into boxes. It counts from the corner that the axes before `axis` give.
void forBoxes(const Shape &shape, Range range, Box box, size_t axis,
              const std::function<void(const Box &)> &use) {
  const size_t inner = product(shape, axis + 1);
  const size_t first = (range.begin + inner - 1) / inner, last = range.end / inner;
  const auto within = [&](size_t index, size_t begin, size_t end) {
    box[axis] = {index, index + 1};
    if (begin < end)
      forBoxes(shape, {begin - index * inner, end - index * inner}, box, axis + 1, use);
  };
  if (first > last)
    return within(last, range.begin, range.end);
  within(first - 1, range.begin, first * inner);
  within(last, last * inner, range.end);
  box[axis] = {first, last};
  if (first < last)
    use(box);
}

// The reverse, in ranges that are as long as they can be.
void visitBox(const poplar::Tensor &tensor, const Shape &shape, const Box &box, size_t axis,
              size_t offset, const Visitor &visitor) {
  const size_t inner = product(shape, axis + 1);
  size_t taken = 1;
  for (size_t later = axis + 1; later < box.size(); ++later)
    taken *= box[later].end - box[later].begin;
  if (taken == inner)
    return tensor.visit({offset + box[axis].begin * inner, offset + box[axis].end * inner},
                        visitor);
  for (size_t index = box[axis].begin; index < box[axis].end; ++index)
    visitBox(tensor, shape, box, axis + 1, offset + index * inner, visitor);
}

// Gives the number of each row of this length that a range meets, and the range within that row.
template <class Use> void forRows(Range range, size_t length, Use use) {
  for (size_t row = range.begin / length; row * length < range.end; ++row)
    use(row, Range{std::max(range.begin, row * length) - row * length,
                   std::min(range.end - row * length, length)});
}

} // namespace
} // namespace standin

namespace poplar {

using namespace standin;

Tensor::Tensor(Type type, Shape shape, View view)
    : type_(type), shape_(std::move(shape)), view_(std::make_shared<View>(std::move(view))) {}

Tensor::Tensor(Variable &variable, Shape shape) {
  const auto list = [&variable] {
    variable.cells.resize(variable.size, {NAN});
    Cells cells;
    for (Cell &cell : variable.cells)
      cells.push_back(&cell);
    return cells;
  };
  const auto visit = [&variable](Range range, const Visitor &visitor) { visitor(variable, range); };
  *this = {variable.type, std::move(shape), {list, visit, {&variable}, false, &variable}};
}

const View &Tensor::view() const {
  if (!valid())
    require(false, "an invalid tensor was used");
  return *view_;
}

size_t Tensor::numElements() const { return view(), product(shape_); }
const std::vector<Variable *> &Tensor::variables() const { return view().variables; }
Variable *Tensor::whole() const { return view().whole; }

const Cells &Tensor::cells() const {
  if (!view().cells)
    view().cells = numElements() ? view().list() : Cells();
  return *view().cells;
}

void Tensor::visit(Range range, const Visitor &visitor) const {
  if (range.begin < range.end)
    view().visit(range, visitor);
}

Tensor Tensor::reshape(const Shape &shape) const {
  require(product(shape) == numElements(), "reshape changes the number of elements");
  Tensor result = *this;
  result.shape_ = shape;
  return result;
}

Tensor Tensor::dimShuffle(const std::vector<unsigned> &order) const {
  std::vector<unsigned> sorted = order, moved;
  std::sort(sorted.begin(), sorted.end());
  require(order.size() == shape_.size() && sorted.back() + 1 == order.size() &&
              std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(),
          "dimShuffle needs a permutation of the dimensions");
  Shape shape;
  Box everything;
  for (const unsigned axis : order) {
    shape.push_back(dim(axis));
    everything.push_back({0, dim(axis)});
    if (dim(axis) != 1)
      moved.push_back(axis);
  }
  if (std::is_sorted(moved.begin(), moved.end()))
    return reshape(shape);

  const auto list = [source = *this, order] {
    Shape offsets{0};
    for (const unsigned axis : order) {
      const size_t size = source.dim(axis), stride = product(source.shape_, axis + 1);
      Shape longer;
      longer.reserve(offsets.size() * size);
      for (const size_t offset : offsets)
        for (size_t index = 0; index < size; ++index)
          longer.push_back(offset + index * stride);
      offsets = std::move(longer);
    }
    Cells picked(offsets.size());
    std::transform(offsets.begin(), offsets.end(), picked.begin(),
                   [&all = source.cells()](size_t offset) { return all[offset]; });
    return picked;
  };
  const auto visit = [source = *this, order, shape, everything](Range range,
                                                                const Visitor &visitor) {
    forBoxes(shape, range, everything, 0, [&](const Box &box) {
      Box original(box.size());
      for (size_t axis = 0; axis < box.size(); ++axis)
        original[order[axis]] = box[axis];
      visitBox(source, source.shape_, original, 0, 0, visitor);
    });
  };
  return {type_, shape, {list, visit, variables(), view().isBroadcast}};
}

Tensor Tensor::slice(size_t begin, size_t end, unsigned axis) const {
  require(begin <= end && end <= dim(axis), "slice is out of range");
  if (end - begin == dim(axis))
    return *this;
  const size_t inner = product(shape_, axis + 1), stride = dim(axis) * inner;
  const size_t start = begin * inner, length = (end - begin) * inner;
  const auto list = [source = *this, stride, start, length] {
    Cells picked;
    for (auto row = source.cells().begin(); row != source.cells().end(); row += stride)
      picked.insert(picked.end(), row + start, row + start + length);
    return picked;
  };
  const auto visit = [source = *this, stride, start, length](Range range, const Visitor &visitor) {
    forRows(range, length, [&](size_t row, Range part) {
      source.visit({row * stride + start + part.begin, row * stride + start + part.end}, visitor);
    });
  };
  Shape shape = shape_;
  shape[axis] = end - begin;
  return {type_, shape, {list, visit, variables(), view().isBroadcast}};
}

Tensor Tensor::broadcast(unsigned count, unsigned axis) const {
  if (count == 1)
    return *this;
  const Tensor repeated = concat(std::vector<Tensor>(count, *this), axis);
  View marked = repeated.view();
  marked.isBroadcast = true;
  return {type_, repeated.shape_, marked};
}

Tensor Tensor::reinterpret(const Type &type) const {
  require(type_ == HALF && type == UNSIGNED_SHORT, "reinterpret of other types");
  Tensor result = *this;
  result.type_ = type; // its cells still hold halves, which `read` turns into bits
  return result;
}

bool Tensor::containsAliases() const {
  if (view().isBroadcast)
    return true;
  std::map<std::pair<const Variable *, size_t>, size_t> ends; // by each piece's beginning
  bool repeats = false;
  visit({0, numElements()}, [&](Variable &variable, Range range) {
    repeats |= !ends.insert({{&variable, range.begin}, range.end}).second;
  });
  return repeats || ends.end() != std::adjacent_find(ends.begin(), ends.end(), [](auto a, auto b) {
                      return a.first.first == b.first.first && a.second > b.first.second;
                    });
}

bool Tensor::holds(Role role) const {
  bool found = false;
  if (std::any_of(variables().begin(), variables().end(), [=](auto v) { return v->role == role; }))
    visit({0, numElements()}, [&](Variable &variable, Range) { found |= variable.role == role; });
  return found;
}

bool Tensor::isParallelWriteable() const { return !containsAliases() && !holds(Role::Constant); }

Tensor concat(const std::vector<Tensor> &parts, unsigned axis) {
  require(!parts.empty(), "concat of no tensors");
  Shape shape = parts[0].shape(), starts{0}; // of the parts, in a row of the result
  View view;
  size_t length = 0;
  for (const Tensor &part : parts) {
    length += shape.at(axis) = part.dim(axis);
    if (part.shape_ != shape || part.type_ != parts[0].type_)
      require(false, "concat of mismatched shapes or types");
    starts.push_back(starts.back() + product(shape, axis));
    view.isBroadcast |= part.view().isBroadcast;
    for (Variable *variable : part.variables())
      if (!std::count(view.variables.begin(), view.variables.end(), variable))
        view.variables.push_back(variable);
  }
  if (parts.size() == 1)
    return parts[0];
  shape[axis] = length;
  view.list = [parts, starts, total = product(shape)] {
    Cells cells;
    cells.reserve(total);
    for (size_t row = 0; cells.size() < total; ++row)
      for (size_t n = 0; n < parts.size(); ++n) {
        const size_t size = starts[n + 1] - starts[n];
        const auto first = parts[n].cells().begin() + row * size;
        cells.insert(cells.end(), first, first + size);
      }
    return cells;
  };
  view.visit = [parts, starts](Range range, const Visitor &visitor) {
    forRows(range, starts.back(), [&](size_t row, Range wanted) {
      size_t n = std::upper_bound(starts.begin(), starts.end(), wanted.begin) - starts.begin() - 1;
      for (; starts[n] < wanted.end; ++n) {
        const size_t corner = row * (starts[n + 1] - starts[n]);
        parts[n].visit({corner + std::max(wanted.begin, starts[n]) - starts[n],
                        corner + std::min(wanted.end, starts[n + 1]) - starts[n]},
                       visitor);
      }
    });
  };
  return {parts[0].elementType(), shape, std::move(view)};
}

Tensor concat(const Tensor &first, const Tensor &second, unsigned axis) {
  return concat({first, second}, axis);
}

} // namespace poplar
