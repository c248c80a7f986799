#include "poplibs.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

using namespace standin;
using poplar::Graph;
using poplar::Tensor;
using poplar::Type;
using poplar::program::Sequence;
using popops::expr::Expr;
using std::size_t;

namespace {

using Values = std::vector<float>;

Values read(const Tensor &tensor) {
  Values values;
  values.reserve(tensor.cells().size());
  for (const Cell *cell : tensor.cells())
    values.push_back(cell->value);
  return values;
}

// A new tensor that `compute` fills when the program runs. The call is counted, and so are the
// bytes that its operands and result take together.
Tensor step(const std::string &name, Graph &graph, Sequence &prog, std::vector<Tensor> operands,
            Type type, const Shape &shape, std::function<Values()> compute) {
  const Tensor out = graph.addVariable(type, shape);
  poputil::mapTensorLinearly(graph, out);
  operands.push_back(out);
  size_t bytes = 0;
  for (const Tensor &tensor : operands) {
    require(!tensor.cells().empty(), name + " of an empty tensor");
    const Type own = tensor.elementType();
    bytes += tensor.cells().size() * (own == poplar::FLOAT ? 4 : own == poplar::HALF ? 2 : 1);
  }
  ++counters()[name];
  counters()["largest step"] = std::max(counters()["largest step"], bytes);
  prog.add([out, compute] {
    auto cell = out.cells().begin();
    for (const float value : compute())
      (*cell++)->value = rounded(value, out.elementType());
  });
  return out;
}

// Sets each node's type. A constant has none of its own, and takes that of the other operand.
std::optional<Type> inferTypes(Expr &node, const std::vector<Tensor> &inputs) {
  if (node.kind == Expr::Const)
    return {};
  if (node.kind == Expr::PlaceHolder)
    return node.type = inputs.at(node.number).elementType();
  std::optional<Type> shared;
  for (size_t n = 0; n < node.operands.size(); ++n) {
    const std::optional<Type> own = inferTypes(node.operands[n], inputs);
    if (node.kind == Expr::Select && n == 2)
      require(own == poplar::BOOL, "the condition of Select, which comes last, must be bool");
    else if (own) {
      require(!shared || shared == own, "an expression has mismatched types");
      shared = own;
    }
  }
  require(shared.has_value(), "the type of a constant cannot be inferred");
  for (Expr &operand : node.operands)
    if (operand.kind == Expr::Const)
      operand.type = *shared;
  return node.kind == Expr::Cast ? node.type : node.type = *shared;
}

float evaluate(const Expr &node, const std::vector<Values> &inputs, size_t element) {
  float x[3] = {};
  for (size_t n = 0; n < node.operands.size(); ++n)
    x[n] = rounded(evaluate(node.operands[n], inputs, element), node.operands[n].type);
  switch (node.kind) {
  case Expr::PlaceHolder:
    return inputs[node.number][element];
  case Expr::Const:
    return node.number;
  case Expr::Cast:
    return x[0];
  case Expr::Exp:
    return std::exp(x[0]);
  case Expr::Sub:
    return x[0] - x[1];
  case Expr::Mul:
    return x[0] * x[1];
  case Expr::Divide:
    return x[0] / x[1];
  case Expr::Max:
    return std::fmax(x[0], x[1]);
  default:
    return x[2] ? x[0] : x[1];
  }
}

} // namespace

void poputil::mapTensorLinearly(Graph &, const Tensor &tensor) {
  for (Cell *cell : tensor.cells())
    cell->mapped = true;
}

Tensor poplin::matMulGrouped(Graph &graph, const Tensor &a, const Tensor &b, Sequence &prog,
                             const Type &outputType, const poplar::DebugContext &,
                             const poplar::OptionFlags &, PlanningCache *) {
  require(a.shape().size() == 3 && b.shape().size() == 3 && a.dim(0) == b.dim(0) &&
              a.dim(2) == b.dim(1),
          "matMulGrouped of mismatched shapes");
  require(a.elementType() == b.elementType() && a.elementType() != poplar::BOOL,
          "matMulGrouped of mismatched types");
  const size_t groups = a.dim(0), m = a.dim(1), k = a.dim(2), n = b.dim(2);
  counters()["multiply-adds"] += groups * m * k * n;
  return step("matMulGrouped", graph, prog, {a, b}, outputType, {groups, m, n}, [=] {
    const Values left = read(a), right = read(b);
    Values sums(groups * m * n); // Partials are float by default.
    for (size_t row = 0; row < groups * m; ++row)
      for (size_t inner = 0; inner < k; ++inner)
        for (size_t col = 0; col < n; ++col)
          sums[row * n + col] += left[row * k + inner] * right[(row / m * k + inner) * n + col];
    return sums;
  });
}

Tensor popops::map(Graph &graph, const Expr &expression, const std::vector<Tensor> &inputs,
                   Sequence &prog, const poplar::DebugContext &) {
  Expr typed = expression;
  inferTypes(typed, inputs);
  // Stricter than PopLibs: the first input has the result's shape, and the others its rank.
  const Shape shape = inputs.at(0).shape();
  std::vector<Tensor> broadcast = inputs;
  for (Tensor &input : broadcast) {
    for (unsigned axis = 0; axis < std::min(shape.size(), input.shape().size()); ++axis)
      if (input.dim(axis) == 1 && shape[axis] > 1)
        input = input.broadcast(shape[axis], axis);
    require(input.shape() == shape, "map of mismatched shapes");
  }
  return step("map", graph, prog, inputs, typed.type, shape, [=] {
    std::vector<Values> values;
    for (const Tensor &input : broadcast)
      values.push_back(read(input));
    Values result(product(shape));
    for (size_t element = 0; element < result.size(); ++element)
      result[element] = evaluate(typed, values, element);
    return result;
  });
}

Tensor popops::cast(Graph &graph, const Tensor &in, const Type &type, Sequence &prog,
                    const poplar::DebugContext &) {
  return step("cast", graph, prog, {in}, type, in.shape(), [=] { return read(in); });
}

Tensor popops::reduce(Graph &graph, const Tensor &in, const Type &outType, const Shape &dims,
                      Operation operation, Sequence &prog, const poplar::DebugContext &) {
  require(operation == Operation::ADD || outType == in.elementType(), "MAX cannot change type");
  Shape shape;
  std::vector<unsigned> order;
  for (unsigned axis = 0; axis < in.shape().size(); ++axis)
    if (!std::count(dims.begin(), dims.end(), axis)) {
      order.push_back(axis);
      shape.push_back(in.dim(axis));
    }
  order.insert(order.end(), dims.begin(), dims.end());
  const Tensor rows = in.dimShuffle(order);
  return step("reduce", graph, prog, {in}, outType, shape, [=] {
    const Values values = read(rows);
    Values totals(product(shape), operation == Operation::ADD ? 0 : -INFINITY);
    const size_t length = values.size() / totals.size();
    for (size_t n = 0; n < values.size(); ++n) {
      float &total = totals[n / length];
      total = operation == Operation::ADD ? total + values[n] : std::fmax(total, values[n]);
    }
    return totals;
  });
}
