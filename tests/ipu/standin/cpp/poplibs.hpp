// A test double of the PopLibs calls that the ops use.
#pragma once

#include "poplar.hpp"

namespace poputil {
void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &tensor);
} // namespace poputil

namespace poplin {
class PlanningCache {};

poplar::Tensor matMulGrouped(poplar::Graph &graph, const poplar::Tensor &a, const poplar::Tensor &b,
                             poplar::program::Sequence &prog, const poplar::Type &outputType,
                             const poplar::DebugContext & = {}, const poplar::OptionFlags & = {},
                             PlanningCache * = nullptr);
} // namespace poplin

namespace popops {
namespace expr {

struct Expr {
  enum Kind { PlaceHolder, Const, Cast, Exp, Sub, Mul, Divide, Max, Select } kind;
  std::vector<Expr> operands;
  float number = 0; ///< A constant, or the index of a placeholder.
  poplar::Type type{};
};

const Expr _1{Expr::PlaceHolder, {}, 0}, _2{Expr::PlaceHolder, {}, 1}, _3{Expr::PlaceHolder, {}, 2};
inline Expr Const(float value) { return {Expr::Const, {}, value}; }
inline Expr Cast(const Expr &a, poplar::Type type) { return {Expr::Cast, {a}, 0, type}; }
inline Expr Exp(const Expr &a) { return {Expr::Exp, {a}}; }
inline Expr Sub(const Expr &a, const Expr &b) { return {Expr::Sub, {a, b}}; }
inline Expr Mul(const Expr &a, const Expr &b) { return {Expr::Mul, {a, b}}; }
inline Expr Divide(const Expr &a, const Expr &b) { return {Expr::Divide, {a, b}}; }
inline Expr Max(const Expr &a, const Expr &b) { return {Expr::Max, {a, b}}; }
/// `c ? a : b`
inline Expr Select(const Expr &a, const Expr &b, const Expr &c) {
  return {Expr::Select, {a, b, c}};
}

} // namespace expr

enum class Operation { ADD, MAX };

poplar::Tensor map(poplar::Graph &graph, const expr::Expr &expression,
                   const std::vector<poplar::Tensor> &inputs, poplar::program::Sequence &prog,
                   const poplar::DebugContext & = {});
poplar::Tensor cast(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Type &type,
                    poplar::program::Sequence &prog, const poplar::DebugContext & = {});
poplar::Tensor reduce(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Type &outType,
                      const std::vector<std::size_t> &dims, Operation operation,
                      poplar::program::Sequence &prog, const poplar::DebugContext & = {});

} // namespace popops
