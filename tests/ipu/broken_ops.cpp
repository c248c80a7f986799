// An op that multiplies by its attribute `factor`, and commits the fault that `fault` names.
#include <popart/opmanager.hpp>
#include <popops/ElementWise.hpp>

namespace {

using namespace popart;
using poplar::Tensor;
namespace pe = popops::expr;

const OperatorIdentifier kScale{"ai.graphcore", "TestScale", 1};
const OperatorIdentifier kScaleGrad{"ai.graphcore", "TestScaleGrad", 1};

struct Scale : Op {
  Scale(const OperatorIdentifier &id, std::string fault, float factor)
      : Op(id, {}), fault(fault), factor(factor) {}

  std::unique_ptr<Op> clone() const override { return std::make_unique<Scale>(*this); }
  float getSubgraphValue() const override { return 0; }
  void setup() override { outInfo(0) = inInfo(0); }

  void appendOutlineAttributes(OpSerialiserBase &os) const override {
    if (fault != "outline" && !(fault == "outline of gradient" && opid.type == kScaleGrad.type))
      os.appendAttribute("factor", factor);
  }

  std::vector<std::unique_ptr<Op>> getGradOps() override {
    std::vector<std::unique_ptr<Op>> ops;
    ops.push_back(std::make_unique<Scale>(kScaleGrad, fault, factor));
    return ops;
  }
  const std::vector<GradInOutMapper> &gradInputInfo() const override {
    static const std::vector<GradInOutMapper> right{{0, 0, GradOpInType::GradOut}},
        wrong{{0, 0, GradOpInType::Out}};
    return fault == "index map" ? wrong : right;
  }
  const std::map<int, int> &gradOutToNonGradIn() const override {
    static const std::map<int, int> outputs{{0, 0}};
    return outputs;
  }

  std::string fault;
  float factor;
};

// Work whose results are dropped, for the models of memory and exchange.
void waste(poplar::Graph &graph, const std::string &fault, const Tensor &in,
           poplar::program::Sequence &prog) {
  const auto twice = [&](const Tensor &x, poplar::program::Sequence &prog) {
    return popops::map(graph, pe::Add(pe::_1, pe::_1), {x}, prog);
  };
  const Tensor quarter = in.flatten().slice(0, in.numElements() / 4, 0);
  if (fault == "a quarter where it lies")
    twice(quarter, prog);
  if (fault == "a quarter on all tiles") {
    const Tensor spread = graph.addVariable(poplar::FLOAT, quarter.shape());
    poputil::mapTensorLinearly(graph, spread);
    prog.add(poplar::program::Copy(quarter, spread));
  }
  const auto copy = [&](const Tensor &from, poplar::program::Sequence &prog) {
    const Tensor to = graph.addVariable(poplar::FLOAT, from.shape());
    poputil::mapTensorLinearly(graph, to);
    prog.add(poplar::program::Copy(from, to));
  };
  const auto inColumns = [&](std::size_t width) {
    return in.reshape({in.dim(0), in.dim(1) / width, width}).dimShuffle({1, 0, 2});
  };
  if (fault == "a copy in columns of 8")
    copy(inColumns(8), prog);
  if (fault == "a copy in columns of 1")
    copy(inColumns(1), prog);
  if (fault == "one row to all tiles")
    copy(in.slice(0, 1, 0).broadcast(in.dim(0), 0), prog);
  if (fault == "a copy in a loop") {
    poplar::program::Sequence body;
    copy(inColumns(8), body);
    prog.add(poplar::program::Repeat(5, body));
  }
  if (fault == "a product of rows") {
    const Tensor matrix = in.reshape({1, in.dim(0), in.dim(1)});
    const Tensor weights = poplin::createMatMulGroupedInputRHS(
        graph, poplar::FLOAT, poplar::FLOAT, matrix.shape(), {1, in.dim(1), 1}, {});
    poplin::matMulGrouped(graph, matrix, weights, prog, poplar::FLOAT);
  }
  if (fault == "three in turn")
    twice(twice(twice(in, prog), prog), prog);
  if (fault == "three at once")
    popops::map(graph, pe::Add(pe::_1, pe::_2), {twice(in, prog), twice(in, prog)}, prog);
  if (fault == "one that a loop reads") {
    poplar::program::Sequence body;
    twice(twice(twice(in, prog), body), body);
    prog.add(poplar::program::Repeat(5, body));
  }
}

struct ScaleOpx : popx::Opx {
  using Opx::Opx;

  void grow(poplar::program::Sequence &prog) const override {
    const std::string fault = getOp<Scale>().fault;
    const Tensor in = getInTensor(0);
    Tensor out =
        popops::map(graph(), pe::Mul(pe::_1, pe::Const(getOp<Scale>().factor)), {in}, prog);
    const Tensor half = popops::cast(graph(), out, poplar::HALF, prog);
    waste(graph(), fault, in, prog);
    if (fault == "unmapped variable")
      graph().addVariable(poplar::FLOAT, {1});
    if (fault == "unmapped constant")
      graph().addConstant(poplar::FLOAT, {1}, 0.0f);
    if (fault == "product shapes")
      poplin::matMulGrouped(graph(), in, in, prog, poplar::FLOAT);
    if (fault == "product types")
      poplin::matMulGrouped(graph(), in, half.dimShuffle({0, 2, 1}), prog, poplar::FLOAT);
    if (fault == "map shapes")
      popops::map(graph(), pe::Mul(pe::_1, pe::_2), {in, in.dimShuffle({0, 2, 1})}, prog);
    if (fault == "map types")
      popops::map(graph(), pe::Mul(pe::_1, pe::_2), {in, half}, prog);
    if (fault == "condition first")
      popops::map(graph(), pe::Select(pe::_1, pe::_1, pe::_1), {in}, prog);
    if (fault == "write to input")
      prog.add(poplar::program::Copy(out, in));
    if (fault == "alias")
      out = poplar::concat(in.slice(0, 1, 1), out.slice(1, 2, 1), 1);
    if (fault == "output shape")
      out = out.dimShuffle({0, 2, 1});
    if (fault == "output type")
      out = half;
    if (fault == "through half")
      out = popops::cast(graph(), half, poplar::FLOAT, prog);
    if (fault == "unwritten") {
      out = graph().addVariable(poplar::FLOAT, in.shape());
      poputil::mapTensorLinearly(graph(), out);
    }
    setOutTensor(0, out);
  }
};

OpCreator<Scale> creator({{kScale, {}}}, [](const OpCreatorInfo &info) {
  return std::make_unique<Scale>(kScale, info.attributes.getAttribute<Attributes::String>("fault"),
                                 info.attributes.getAttribute<Attributes::Float>("factor"));
});
popx::OpxCreator<ScaleOpx> opxCreator(kScale), gradOpxCreator(kScaleGrad);

} // namespace
