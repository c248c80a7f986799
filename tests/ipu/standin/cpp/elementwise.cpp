// Expressions and casts, with the temporaries and tile mappings of popops/ElementWise.cpp.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <optional>

#include "calls.hpp"

using namespace standin;
using poplar::DebugContext;
using poplar::Graph;
using poplar::Tensor;
using poplar::Type;
using poplar::program::Sequence;
using popops::expr::Expr;
using std::size_t;

namespace {

using Tensors = std::vector<Tensor>;

// Sets each node's type. A constant has none of its own, and takes that of the other operand.
std::optional<Type> inferTypes(Expr &node, const Tensors &inputs) {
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
  require(node.kind != Expr::And || shared == poplar::BOOL, "And takes only bool");
  for (Expr &operand : node.operands)
    if (operand.kind == Expr::Const)
      operand.type = *shared;
  const auto isOneOf = [&](std::initializer_list<Expr::Kind> kinds) {
    return std::count(kinds.begin(), kinds.end(), node.kind);
  };
  require(!isOneOf({Expr::BitwiseOr, Expr::BitwiseXor, Expr::Shr}) ||
              shared == poplar::UNSIGNED_INT,
          "operations on bits take only unsigned");
  if (node.kind != Expr::Cast)
    node.type =
        isOneOf({Expr::IsFinite, Expr::Equal, Expr::Gt, Expr::Gte}) ? poplar::BOOL : *shared;
  return node.type;
}

double apply(Expr::Kind kind, Type type, double a, double b, double c) {
  const bool wraps = type == poplar::UNSIGNED_INT;
  switch (kind) {
  case Expr::Exp:
    return std::exp(float(a));
  case Expr::Inv:
    return 1 / a;
  case Expr::Log:
    return std::log(float(a));
  case Expr::Tanh:
    return std::tanh(float(a));
  case Expr::Add:
    return wraps ? unsigned(a) + unsigned(b) : a + b;
  case Expr::Sub:
    return a - b;
  case Expr::Mul:
  case Expr::And:
    return wraps ? unsigned(a) * unsigned(b) : a * b;
  case Expr::Divide:
    return wraps || type == poplar::INT ? std::trunc(a / b) : a / b;
  case Expr::BitwiseOr:
    return unsigned(a) | unsigned(b);
  case Expr::BitwiseXor:
    return unsigned(a) ^ unsigned(b);
  case Expr::Shr:
    return unsigned(a) >> unsigned(b);
  case Expr::IsFinite:
    return std::isfinite(a);
  case Expr::Min:
    return std::fmin(a, b);
  case Expr::Max:
    return std::fmax(a, b);
  case Expr::Equal:
    return a == b;
  case Expr::Gt:
    return a > b;
  case Expr::Gte:
    return a >= b;
  case Expr::Select:
    return c ? a : b;
  default:
    return a;
  }
}

Values evaluate(const Expr &node, const Tensors &inputs, size_t count) {
  if (node.kind == Expr::Const)
    return Values(count, rounded(node.number, node.type));
  if (node.kind == Expr::PlaceHolder) {
    const Values values = read(inputs[node.number]);
    return values.size() == count ? values : Values(count, values[0]);
  }
  const auto used = [&](Values values, Type type) { // Select copies bits
    return node.kind == Expr::Select ? values : computed(std::move(values), type);
  };
  std::vector<Values> x;
  for (const Expr &operand : node.operands)
    x.push_back(used(evaluate(operand, inputs, count), operand.type));
  Values &a = x[0], &b = x[1 % x.size()], &c = x.back();
  for (size_t n = 0; n < count; ++n)
    a[n] = rounded(apply(node.kind, node.type, a[n], b[n], c[n]), node.type);
  return used(std::move(a), node.type);
}

template <class Test> size_t countNodes(const Expr &node, Test test) {
  size_t count = test(node);
  for (const Expr &operand : node.operands)
    count += countNodes(operand, test);
  return count;
}

size_t operations(const Expr &root) {
  return countNodes(root, [](const Expr &node) { return !node.operands.empty(); });
}

// Expr.cpp prints 1e10 into a codelet as "1e+10.f".
bool isMisprinted(const Expr &node) {
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", float(node.number));
  return node.kind == Expr::Const && node.type != poplar::UNSIGNED_INT && std::strchr(text, 'e') &&
         !std::strchr(text, '.');
}

// ExpressionGenerator.cpp
bool isFused(const Expr &root, const Tensors &inputs) {
  const auto fits = [&](const Tensor &input) {
    return input.numElements() == 1 ||
           (input.shape() == inputs[0].shape() && !input.containsAliases());
  };
  const bool fused = operations(root) > 1 && std::all_of(inputs.begin(), inputs.end(), fits) &&
                     !countNodes(root, [](const Expr &x) { return !std::isfinite(x.number); });
  require(!fused || !countNodes(root, isMisprinted), "PopLibs would misprint a constant");
  return fused;
}

// Stricter than PopLibs: all but scalars must have one rank.
Shape commonShape(const Tensors &inputs) {
  Shape shape = inputs.at(0).shape();
  for (const Tensor &input : inputs) {
    if (input.numElements() == 1) {
      shape = shape.empty() ? input.shape() : shape;
      continue;
    }
    if (product(shape) == 1)
      shape = input.shape();
    require(input.shape().size() == shape.size(), "map of mismatched shapes");
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = shape[axis] == 1 ? input.dim(axis) : shape[axis];
      require(input.dim(axis) == 1 || input.dim(axis) == shape[axis], "map of mismatched shapes");
    }
  }
  return shape;
}

// ElementWiseUtil.cpp: like the best spread of the operands that have no aliases, or else linear.
Tensor outputFor(Graph &graph, Type type, const Tensors &inputs) {
  const Tensor out = graph.addVariable(type, commonShape(inputs));
  poputil::mapTensorLinearly(graph, out);
  // The choice waits until the model of memory asks for it.
  out.whole()->mapping.like = [&graph, inputs, size = out.numElements(), chosen = Tensor(),
                               fullest = size_t(0)]() mutable {
    if (!fullest) {
      fullest = SIZE_MAX;
      for (const Tensor &input : inputs)
        if (input.numElements() == size && !input.containsAliases()) {
          const Load own = elementsOf(graph, input);
          if (const size_t most = *std::max_element(own.begin(), own.end()); most < fullest)
            fullest = most, chosen = input;
        }
    }
    return chosen;
  };
  return out;
}

// Vertices run where `out` lies, and get a copy of any operand that lies elsewhere. A binary
// operation has vertices for a broadcast operand, and a fused one for scalars. Select has neither.
Load copiesFor(const Graph &graph, const Expr &root, const Tensors &inputs, const Tensor &out) {
  const bool expands = root.kind == Expr::Select && operations(root) == 1;
  size_t bytes = 0;
  for (const Tensor &input : inputs)
    if (input.numElements() < out.numElements() ? expands : !lieTogether(input, out))
      bytes += graph.getTarget().getTypeSize(input.elementType());
  return scaled(elementsOf(graph, out), bytes);
}

Tensor broadcastTo(Tensor input, const Shape &shape) {
  if (input.numElements() == 1)
    input = input.reshape(Shape(shape.size(), 1));
  for (unsigned axis = 0; axis < shape.size(); ++axis)
    input = input.broadcast(shape[axis] / input.dim(axis), axis);
  return input;
}

// One step, which is one operation or a fused expression.
void addMap(Graph &graph, const Expr &root, const Tensors &inputs, const Tensor &out,
            Sequence &prog) {
  require(out.shape() == commonShape(inputs) && out.elementType() == root.type,
          "the result of mapInPlace does not fit its first operand");
  const auto compute = [=] {
    Tensors broadcast = inputs;
    for (Tensor &input : broadcast)
      input = input.numElements() > 1 ? broadcastTo(input, out.shape()) : input;
    return evaluate(root, broadcast, out.numElements());
  };
  const auto exchange = [=](Traffic &traffic) {
    for (const Tensor &input : inputs)
      if (input.numElements() < out.numElements() || !lieTogether(input, out))
        traffic.addOperand(broadcastTo(input, out.shape()), out);
  };
  addCall(
      "map", prog, inputs, out, compute,
      [=, &graph] { return copiesFor(graph, root, inputs, out); }, exchange);
}

// One operation at a time, each with a result of its own, or else in `target`.
Tensor mapEach(Graph &graph, Expr node, const Tensors &inputs, Sequence &prog, Tensor target = {}) {
  if (node.kind == Expr::PlaceHolder)
    return inputs[node.number];
  if (node.kind == Expr::Const) {
    const Tensor constant = graph.addConstant(node.type, {}, node.number);
    poputil::mapTensorLinearly(graph, constant);
    return constant;
  }
  Tensors operands;
  for (Expr &operand : node.operands) {
    operands.push_back(mapEach(graph, operand, inputs, prog));
    operand = {Expr::PlaceHolder, {}, double(operands.size() - 1)};
  }
  const Tensor out = target.valid() ? target : outputFor(graph, node.type, operands);
  addMap(graph, node, operands, out, prog);
  return out;
}

} // namespace

Tensor popops::map(Graph &graph, const Expr &expression, const Tensors &inputs, Sequence &prog,
                   const DebugContext &) {
  Expr typed = expression;
  inferTypes(typed, inputs);
  if (!isFused(typed, inputs))
    return mapEach(graph, typed, inputs, prog);
  const Tensor out = outputFor(graph, typed.type, inputs);
  addMap(graph, typed, inputs, out, prog);
  return out;
}

void popops::mapInPlace(Graph &graph, const Expr &expression, const Tensors &inputs, Sequence &prog,
                        const DebugContext &) {
  Expr typed = expression;
  inferTypes(typed, inputs);
  if (isFused(typed, inputs))
    return addMap(graph, typed, inputs, inputs[0], prog);
  require(operations(typed) == 1, "mapInPlace of an expression that is not fused");
  mapEach(graph, typed, inputs, prog, inputs[0]);
}

// Cast.cpp clones its operand.
Tensor popops::cast(Graph &graph, const Tensor &in, const Type &type, Sequence &prog,
                    const DebugContext &) {
  const Tensor out = graph.addVariable(type, in.shape());
  out.whole()->mapping = alike(in);
  addCall("cast", prog, {in}, out,
          [=] { return computed(computed(read(in), in.elementType()), type); });
  return out;
}
