// Views. Each can list its cells, to compute, and trace a patch to its variables, to be measured.
#include <algorithm>
#include <cmath>
#include <optional>

#include "poplar.hpp"

using std::size_t;

namespace standin {

struct View {
  std::function<Cells()> list;
  std::function<void(const Patch &, const Tracer &)> trace;
  std::vector<Variable *> variables;
  bool isBroadcast = false;
  Variable *whole = nullptr;
  mutable std::optional<Cells> cells = {};
};

namespace {

// Cuts a patch until it wraps around no row of these lengths.
void cutAtRows(const Patch &patch, const Shape &lengths, size_t next, const UsePatch &use) {
  if (next == lengths.size())
    return use(patch);
  const size_t length = lengths[next];
  cut(
      patch, length, [=](size_t) { return length; },
      [&](const Patch &part) { cutAtRows(part, lengths, next + 1, use); });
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
  const auto trace = [&variable](const Patch &patch, const Tracer &tracer) {
    tracer(variable, patch);
  };
  *this = {variable.type, std::move(shape), {list, trace, {&variable}, false, &variable}};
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

void Tensor::trace(const Patch &patch, const Tracer &tracer) const { view().trace(patch, tracer); }

void Tensor::visit(Range range, const Visitor &visitor) const {
  if (range.begin < range.end)
    trace(Patch::of(range), [&](Variable &variable, Patch patch) {
      const size_t run = patch.takeRuns(false);
      patch.forEach([&](size_t place, size_t) { visitor(variable, {place, place + run}); });
    });
}

Tensor Tensor::rearranged(Shape shape, Shape lengths, std::function<size_t(size_t)> move,
                          bool isBroadcast) const {
  const auto list = [source = *this, move, size = product(shape)] {
    const Cells &all = source.cells();
    Cells picked(size);
    for (size_t n = 0; n < size; ++n)
      picked[n] = all[move(n)];
    return picked;
  };
  const auto trace = [source = *this, lengths, move](const Patch &patch, const Tracer &tracer) {
    cutAtRows(patch, lengths, 0,
              [&](const Patch &part) { source.trace(moved(part, move), tracer); });
  };
  return {type_, shape, {list, trace, variables(), isBroadcast || view().isBroadcast}};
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
  Shape shape, sizes, strides, lengths;
  for (const unsigned axis : order) {
    shape.push_back(dim(axis));
    if (dim(axis) != 1)
      moved.push_back(axis);
  }
  if (std::is_sorted(moved.begin(), moved.end()))
    return reshape(shape);
  for (auto axis = moved.rbegin(); axis != moved.rend(); ++axis) {
    sizes.push_back(dim(*axis));
    strides.push_back(product(shape_, *axis + 1));
    lengths.insert(lengths.begin(), product(sizes));
  }
  return rearranged(shape, lengths, [sizes, strides](size_t n) {
    size_t place = 0;
    for (size_t axis = 0; axis < sizes.size(); n /= sizes[axis++])
      place += n % sizes[axis] * strides[axis];
    return place;
  });
}

Tensor Tensor::slice(size_t begin, size_t end, unsigned axis) const {
  require(begin <= end && end <= dim(axis), "slice is out of range");
  if (end - begin == dim(axis))
    return *this;
  const size_t inner = product(shape_, axis + 1), stride = dim(axis) * inner;
  const size_t start = begin * inner, length = (end - begin) * inner;
  Shape shape = shape_;
  shape[axis] = end - begin;
  return rearranged(shape, {length},
                    [=](size_t n) { return n / length * stride + start + n % length; });
}

Tensor Tensor::broadcast(unsigned count, unsigned axis) const {
  if (count == 1)
    return *this;
  Shape shape = shape_;
  shape.at(axis) *= count;
  const size_t length = product(shape_, axis), all = count * length;
  return rearranged(
      shape, {all, length}, [=](size_t n) { return n / all * length + n % length; }, true);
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
  view.trace = [parts, starts](const Patch &patch, const Tracer &tracer) {
    const size_t length = starts.back();
    const auto after = [&](size_t at) {
      return std::upper_bound(starts.begin(), starts.end(), at);
    };
    cut(
        patch, length, [&](size_t column) { return *after(column); },
        [&](const Patch &own) {
          const auto end = after(own.start % length);
          const size_t first = end[-1], size = *end - first;
          const auto move = [=](size_t n) { return n / length * size + n % length - first; };
          parts[end - starts.begin() - 1].trace(moved(own, move), tracer);
        });
  };
  return {parts[0].elementType(), shape, std::move(view)};
}

Tensor concat(const Tensor &first, const Tensor &second, unsigned axis) {
  return concat({first, second}, axis);
}

} // namespace poplar
