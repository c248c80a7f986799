// What each PopART op computes, and how it is differentiated.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <popart/op.hpp>

#include "checks.hpp"
#include "popsparse_py.hpp"

namespace popsparse_py::detail {

/// A hash of the sources that this library was built from.
extern const char *const kSourceHash;

/// The attributes of a forward op, which its gradient ops share.
struct Config {
  std::optional<Layout> layout;
  std::string digest;
  std::size_t maxTemporaryBytes;
  Product product;
  std::uint32_t fillBits;
  float scale, softcap, dropout;
  std::size_t selectionWidth;
  /// As for PopART's own product: 0 and "" leave them to the session.
  float availableMemory;
  std::string partialsType;
};

struct Lowering {
  poplar::Graph &graph;
  const Config &config;
  const Options &options;
  std::vector<poplar::Tensor> in; ///< One that is not connected is invalid.
  poplar::program::Sequence &prog;
  const poplar::DebugContext &debug;
};

using Grow = std::vector<poplar::Tensor> (*)(const Lowering &);

struct GradientRule {
  const char *name;
  std::vector<int> served; ///< For each output, the forward input whose gradient it is.
  /// Those that name a forward input that is not connected are left out.
  std::vector<popart::GradInOutMapper> inputs;
  Grow grow;
  std::set<int> optionalInputs = {};
};

struct ForwardRule {
  const char *name;
  int floats; ///< Its first inputs, which are all half or all float. Any others are masks.
  /// The first output has the type of those, and a second is float.
  std::vector<Shape> (*shapes)(const Config &, const std::vector<Shape> &floats);
  Grow grow;
  /// An op for each input if they share no work, so that PopART can prune the unused ones.
  std::vector<GradientRule> gradients;
  bool isCast = false; ///< It then takes no layout, and its output is float.
};

const std::vector<ForwardRule> &forwardRules();

} // namespace popsparse_py::detail
