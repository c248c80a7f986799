// Registers the ops of op_table.cpp with PopART when the library is loaded.
#include <map>
#include <memory>
#include <stdexcept>

#include <popart/op.hpp>
#include <popart/opmanager.hpp>
#include <popart/opserialiser.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/shapeinference.hpp>

#include "op_table.hpp"

namespace popsparse_py::detail {
namespace {

using Attributes = popart::Attributes;

// Other domains have no default opset in PopART.
popart::OperatorIdentifier identifier(const char *name) { return {"ai.graphcore", name, 1}; }

Config readConfig(const Attributes &attributes) {
  const auto words = attributes.getAttribute<Attributes::Ints>("layout");
  const auto number = [&](const char *key) {
    return attributes.getAttribute<Attributes::Int>(key, 0);
  };
  return {Layout(std::vector<std::int32_t>(words.begin(), words.end())),
          attributes.getAttribute<Attributes::String>("digest"),
          {std::size_t(number("max_temporary_bytes"))},
          {number("transpose") != 0, number("dense_first") != 0},
          std::uint32_t(number("fill_bits"))};
}

// `node` is an Op or a ShapeInferenceContext.
template <class Node>
popart::TensorInfo outputInfo(const ForwardRule &rule, const Config &config, const Node &node) {
  const popart::DataType type = node.inInfo(0).dataType();
  std::vector<Shape> shapes;
  for (std::size_t n = 0; n < rule.gradients.size(); ++n) {
    if (node.inInfo(n).dataType() != type ||
        (type != popart::DataType::FLOAT16 && type != popart::DataType::FLOAT))
      throw std::invalid_argument(std::string(rule.name) +
                                  " needs inputs that are all FLOAT16 or all FLOAT");
    shapes.push_back(node.inInfo(n).shape_szt());
  }
  const Shape shape = rule.shape(config, shapes);
  return popart::TensorInfo(type, popart::Shape(shape.begin(), shape.end()));
}

// Without this, PopART's builder knows no shape downstream, and PopTorch's `unfold` reads those.
void inferShape(const ForwardRule &rule, popart::ShapeInferenceContext &context) {
  try {
    const popart::TensorInfo info = outputInfo(rule, readConfig(context.getAttributes()), context);
    context.outInfo(0) = info;
  } catch (const std::invalid_argument &) {
    // The builder may not know the inputs. `setup` does, and reports a real fault.
  }
}

class SparseOp : public popart::Op {
public:
  SparseOp(const char *name, const Settings &settings, Config config, int inputs, Grow grow)
      : Op(identifier(name), settings), config(std::move(config)), inputs(inputs), grow(grow) {}

  float getSubgraphValue() const final { return getHighSubgraphValue(); }

  // Ops that agree in these may share one compiled body, and models that do, one cached executable.
  void appendOutlineAttributes(popart::OpSerialiserBase &os) const final {
    Op::appendOutlineAttributes(os);
    os.appendAttribute("source_hash", std::string(kSourceHash));
    os.appendAttribute("digest", config.digest);
    os.appendAttribute("max_temporary_bytes", std::int64_t(config.options.maxTemporaryBytes));
    os.appendAttribute("transpose", std::int64_t(config.product.transpose));
    os.appendAttribute("dense_first", std::int64_t(config.product.denseFirst));
    os.appendAttribute("fill_bits", std::int64_t(config.fillBits));
  }

  const Config config;
  const int inputs;
  const Grow grow;
};

class GradientOp final : public SparseOp {
public:
  GradientOp(const GradientRule &rule, const SparseOp &forward, int input)
      : SparseOp(rule.name, forward.getSettings(), forward.config, rule.inputs.size(), rule.grow),
        rule_(rule), info_(forward.inInfo(input)), outputs_{{0, input}} {}

  std::unique_ptr<Op> clone() const override { return std::make_unique<GradientOp>(*this); }
  void setup() override { outInfo(0) = info_; }
  const std::vector<popart::GradInOutMapper> &gradInputInfo() const override {
    return rule_.inputs;
  }
  const std::map<int, int> &gradOutToNonGradIn() const override { return outputs_; }

private:
  const GradientRule &rule_;
  popart::TensorInfo info_;
  std::map<int, int> outputs_;
};

class ForwardOp final : public SparseOp {
public:
  ForwardOp(const ForwardRule &rule, const popart::OpCreatorInfo &info)
      : SparseOp(rule.name, info.settings, readConfig(info.attributes), rule.gradients.size(),
                 rule.grow),
        rule_(rule) {}

  std::unique_ptr<Op> clone() const override { return std::make_unique<ForwardOp>(*this); }
  void setup() override { outInfo(0) = outputInfo(rule_, config, *this); }

  std::vector<std::unique_ptr<Op>> getGradOps() override {
    std::vector<std::unique_ptr<Op>> ops;
    for (int n = 0; n < inputs; ++n)
      ops.push_back(std::make_unique<GradientOp>(rule_.gradients[n], *this, n));
    return ops;
  }

private:
  const ForwardRule &rule_;
};

class SparseOpx final : public popart::popx::Opx {
public:
  SparseOpx(popart::Op *op, popart::popx::Devicex *device) : Opx(op, device) {
    verifyOp<SparseOp>(op);
  }

  void grow(poplar::program::Sequence &prog) const override {
    const auto &op = getOp<SparseOp>();
    std::vector<poplar::Tensor> inputs;
    // PopART lets a lowered tensor differ from its declared shape by leading ones.
    for (int n = 0; n < op.inputs; ++n)
      inputs.push_back(getInTensor(n).reshape(op.inInfo(n).shape_szt()));
    const poplar::DebugContext debug = debugContext();
    setOutTensor(0, op.grow({graph(), op.config, inputs, prog, debug}));
  }
};

bool registerOps() {
  for (const ForwardRule &rule : forwardRules()) {
    const popart::OpDefinitions definitions{{identifier(rule.name), popart::OpDefinition()}};
    const popart::OpManager::OpFactoryFunc create = [&rule](const popart::OpCreatorInfo &info) {
      return std::unique_ptr<popart::Op>(new ForwardOp(rule, info));
    };
    popart::OpCreator<ForwardOp>{definitions, create};
    popart::popx::OpxCreator<SparseOpx>{identifier(rule.name)};
    // A second registration would throw while the library loads, and so abort the process.
    if (!popart::ShapeInferenceFunctions::hasFunction(identifier(rule.name)))
      popart::ShapeInferenceFunctions::registerFunction(
          identifier(rule.name),
          [&rule](popart::ShapeInferenceContext &context) { inferShape(rule, context); });
    for (const GradientRule &gradient : rule.gradients)
      popart::popx::OpxCreator<SparseOpx>{identifier(gradient.name)};
  }
  return true;
}

[[maybe_unused]] const bool registered = registerOps();

} // namespace
} // namespace popsparse_py::detail
