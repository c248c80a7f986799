// Creates, differentiates, outlines and runs registered ops, for session.py.
//
// Each exported function answers with a Python literal, or with "!" and an error message.
#include <algorithm>
#include <sstream>

#include "memory.hpp"
#include "popart.hpp"

using namespace popart;
using standin::Cell;
using standin::require;

namespace {

// What outlining lets several ops share.
struct Body {
  popx::Devicex device;
  poplar::program::Sequence program;
};

struct Session {
  std::vector<std::unique_ptr<Op>> ops;
  std::map<std::string, std::unique_ptr<Body>> bodies;
  std::map<int, Attributes> forwardAttributes; ///< By handle.
  SessionOptions options;
  poplar::OptionFlags matmulOptions;
  // Gathered for the next call of `create` or `run`.
  Attributes attributes;
  std::map<int, const double *> inputs;
  std::map<int, std::vector<double>> outputs;
} session;

const char *reply(const std::function<void(std::ostream &)> &write) {
  static std::string text;
  try {
    std::ostringstream stream;
    write(stream);
    text = stream.str();
  } catch (const std::exception &error) {
    text = std::string("!") + error.what();
  }
  return text.c_str();
}

std::string describe(const TensorInfo &info) {
  std::string text = "(" + std::to_string(int(info.dataType())) + ", [";
  for (const std::size_t size : info.shape_szt())
    text += std::to_string(size) + ",";
  return text + "])";
}

poplar::Type typeOf(const TensorInfo &info) {
  return std::vector{poplar::BOOL, poplar::HALF, poplar::FLOAT, poplar::INT}.at(
      int(info.dataType()));
}

bool isMask(const TensorInfo &info) {
  return info.dataType() == DataType::BOOL || info.dataType() == DataType::INT32;
}

// PopART's transforms replace ops by their clones, so only a clone is ever run.
std::size_t keepClone(const Op &op) {
  session.ops.push_back(op.clone());
  return session.ops.size() - 1;
}

std::string outlineKey(const Op &op) {
  OpSerialiserBase key;
  key.text = op.opid.key();
  for (const auto &input : op.inputInfos)
    key.text += " " + std::to_string(input.first) + describe(input.second);
  op.appendOutlineAttributes(key);
  return key.text;
}

// PopART's builder asks before the op exists, and may not know the inputs.
void checkShapeInference(Op &op, const Attributes &attributes) {
  const auto &infer = ShapeInferenceFunctions::functions().at(op.opid);
  ShapeInferenceContext known{op.inputInfos, {}, attributes};
  for (const auto &input : op.inputInfos)
    for (const DataType type : {input.second.dataType(), DataType::UNDEFINED}) {
      ShapeInferenceContext unknown = known;
      unknown.inputInfos[input.first] = {type, {}};
      infer(unknown);
      require(unknown.outputInfos.empty() || isMask(input.second),
              "a shape was inferred from an unknown one");
    }
  infer(known);
  for (const auto &[index, info] : op.outputInfos)
    require(describe(known.outputInfos.at(index)) == describe(info),
            "shape inference disagrees with setup");
  ++standin::counters()["inferred shapes"];
}

std::unique_ptr<Body> grow(Op &op) {
  auto body = std::make_unique<Body>();
  popx::Devicex &device = body->device;
  for (const auto &[index, info] : op.inputInfos) {
    device.inputs[index] = device.graph.addVariable(typeOf(info), info.shape_szt());
    device.inputs[index].whole()->role = standin::Role::Input;
    poputil::mapTensorLinearly(device.graph, device.inputs[index]);
  }
  device.ownIr = {session.options};
  device.ownLowering = {session.matmulOptions};
  const auto factory = popx::OpxManager::factories().find(op.opid);
  require(factory != popx::OpxManager::factories().end(), "no Opx for " + op.opid.key());
  factory->second(&op, &device)->grow(body->program);

  device.graph.requireMapped();
  require(op.outputInfos.size() == device.outputs.size(), "the outputs are not those of setup");
  for (const auto &[index, out] : device.outputs) {
    const TensorInfo &info = op.outputInfos.at(index);
    require(out.shape() == info.shape_szt(), "the output's shape disagrees with setup");
    require(out.elementType() == typeOf(info), "the output's type disagrees with setup");
    require(!out.holds(standin::Role::Input), "the output aliases an input");
    require(out.isParallelWriteable(), "the output holds a constant or a repeated element");
  }
  return body;
}

Body &bodyOf(int handle) {
  Op &op = *session.ops[handle];
  op.setup();
  if (ShapeInferenceFunctions::hasFunction(op.opid))
    checkShapeInference(op, session.forwardAttributes.at(handle));
  std::unique_ptr<Body> &body = session.bodies[outlineKey(op)];
  if (!body)
    body = grow(op);
  return *body;
}

} // namespace

std::map<OperatorIdentifier, OpManager::OpFactoryFunc> &OpManager::factories() {
  static std::map<OperatorIdentifier, OpFactoryFunc> all;
  return all;
}

std::map<OperatorIdentifier, popx::OpxManager::OpxFactoryFunc> &popx::OpxManager::factories() {
  static std::map<OperatorIdentifier, OpxFactoryFunc> all;
  return all;
}

std::map<OperatorIdentifier, ShapeInferenceFunctions::Function> &
ShapeInferenceFunctions::functions() {
  static std::map<OperatorIdentifier, Function> all;
  return all;
}

namespace popart::core {
const char *versionString() { return "stand-in"; }
const char *packageHash() { return STANDIN_HASH; }
} // namespace popart::core

extern "C" {

const char *standin_reset() {
  session = {};
  standin::counters().clear();
  return "None";
}

const char *standin_attribute(const char *key, std::int64_t number, const std::int64_t *numbers,
                              int count, float real, const char *text) {
  session.attributes.stored[key] = {number, {numbers, numbers + count}, real, text};
  return "None";
}

// `partialsTypeMatMuls`, or else one of `matmulOptions`.
const char *standin_option(const char *key, const char *value) {
  if (key == std::string("partialsTypeMatMuls"))
    session.options.partialsTypeMatMuls = value;
  else
    session.matmulOptions.set(key, value);
  return "None";
}

const char *standin_create(const char *domain, const char *type, int version) {
  return reply([&](std::ostream &out) {
    const Attributes attributes = std::move(session.attributes);
    session.attributes = {};
    const OperatorIdentifier opid(domain, type, version);
    const auto factory = OpManager::factories().find(opid);
    require(factory != OpManager::factories().end(), "no op is registered as " + opid.key());
    const int handle = keepClone(*factory->second({opid, {}, attributes}));
    session.forwardAttributes[handle] = attributes;
    out << handle;
  });
}

const char *standin_connect(int op, int index, int type, const std::int64_t *shape, int rank,
                            const double *data) {
  session.ops[op]->inputInfos[index] = {DataType(type), Shape(shape, shape + rank)};
  session.inputs[index] = data;
  return "None";
}

// The type and shape of each output.
const char *standin_build(int handle) {
  return reply([&](std::ostream &out) {
    bodyOf(handle);
    out << "[";
    for (const auto &output : session.ops[handle]->outputInfos)
      out << describe(output.second) << ",";
    out << "]";
  });
}

// For an op that has been built: the address of each output's values.
const char *standin_run(int handle) {
  return reply([&](std::ostream &out) {
    const Body &body = *session.bodies.at(outlineKey(*session.ops[handle]));
    for (const auto &[index, tensor] : body.device.inputs) {
      const double *data = session.inputs.at(index);
      for (Cell *cell : tensor.cells())
        cell->value = *data++;
    }
    body.program.run();
    out << "[";
    for (const auto &[index, tensor] : body.device.outputs) {
      std::vector<double> &values = session.outputs[index] = {};
      for (const Cell *cell : tensor.cells())
        values.push_back(cell->value);
      out << reinterpret_cast<std::size_t>(values.data()) << ",";
    }
    out << "]";
  });
}

// For each gradient op: its handle, the forward input that each output serves, its own inputs'
// sources, and those of its inputs that may be missing.
const char *standin_gradients(int handle) {
  return reply([&](std::ostream &out) {
    out << "[";
    for (const auto &grad : session.ops[handle]->getGradOps()) {
      out << "(" << keepClone(*grad) << ",{";
      for (const auto &[output, served] : grad->gradOutToNonGradIn())
        out << output << ":" << served << ",";
      out << "},{";
      for (const GradInOutMapper &input : grad->gradInputInfo())
        out << input.iGrad << ":(" << int(input.type) << "," << input.iNonGrad << "),";
      out << "},[";
      for (const int index : grad->optionalInputs())
        out << index << ",";
      out << "]),";
    }
    out << "]";
  });
}

// For each body: its outline key, and the fields of its `Footprint`.
const char *standin_footprints() {
  return reply([&](std::ostream &out) {
    out << "[";
    for (const auto &[key, body] : session.bodies) {
      std::vector<poplar::Tensor> outputs;
      for (const auto &output : body->device.outputs)
        outputs.push_back(output.second);
      const auto found = standin::footprintOf(body->device.graph, body->program, outputs);
      out << "(\"" << key << "\"," << found.temporaries << "," << found.steps << "," << found.pieces
          << "),";
    }
    out << "]";
  });
}

// The counters, and the outline key of each body.
const char *standin_report() {
  return reply([&](std::ostream &out) {
    out << "{";
    for (const auto &[name, count] : standin::counters())
      out << "'" << name << "':" << count << ",";
    out << "},[";
    for (const auto &body : session.bodies)
      out << '"' << body.first << "\",";
    out << "]";
  });
}

} // extern "C"
