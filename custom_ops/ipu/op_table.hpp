// What each PopART op computes, and how it is differentiated.
#pragma once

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
  Layout layout;
  std::string digest;
  Options options;
  Product product;
  std::uint32_t fillBits;
};

struct Lowering {
  poplar::Graph &graph;
  const Config &config;
  std::vector<poplar::Tensor> in;
  poplar::program::Sequence &prog;
  const poplar::DebugContext &debug;
};

using Grow = poplar::Tensor (*)(const Lowering &);

struct GradientRule {
  const char *name;
  std::vector<popart::GradInOutMapper> inputs;
  Grow grow;
};

struct ForwardRule {
  const char *name;
  Shape (*shape)(const Config &, const std::vector<Shape> &inputs);
  Grow grow;
  /// One op for each input, so that PopART can prune those that are not needed.
  std::vector<GradientRule> gradients;
};

const std::vector<ForwardRule> &forwardRules();

} // namespace popsparse_py::detail
