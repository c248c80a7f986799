// A test double of the PopLibs calls that the ops use.
#pragma once

#include "poplar.hpp"

namespace poputil {
/// Stricter than PopLibs: it takes only a whole variable.
void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &tensor);
} // namespace poputil

namespace poplin {
class PlanningCache {
public:
  /// Not in PopLibs: what the counters call it.
  std::string name = "own";
};

poplar::Tensor createMatMulGroupedInputLHS(poplar::Graph &graph, const poplar::Type &inputType,
                                           const poplar::Type &outputType, const standin::Shape &a,
                                           const standin::Shape &b, const poplar::DebugContext &,
                                           const poplar::OptionFlags & = {},
                                           PlanningCache * = nullptr);
poplar::Tensor createMatMulGroupedInputRHS(poplar::Graph &graph, const poplar::Type &inputType,
                                           const poplar::Type &outputType, const standin::Shape &a,
                                           const standin::Shape &b, const poplar::DebugContext &,
                                           const poplar::OptionFlags & = {},
                                           PlanningCache * = nullptr);
poplar::Tensor matMulGrouped(poplar::Graph &graph, const poplar::Tensor &a, const poplar::Tensor &b,
                             poplar::program::Sequence &prog, const poplar::Type &outputType,
                             const poplar::DebugContext & = {}, const poplar::OptionFlags & = {},
                             PlanningCache * = nullptr);
} // namespace poplin

namespace popops {
namespace expr {

struct Expr {
  enum Kind {
    PlaceHolder,
    Const,
    Cast,
    Exp,
    Inv,
    Log,
    Tanh,
    IsFinite,
    Add,
    Sub,
    Mul,
    Divide,
    Min,
    Max,
    BitwiseOr,
    BitwiseXor,
    Shr,
    And,
    Equal,
    Gt,
    Gte,
    Select
  } kind;
  std::vector<Expr> operands;
  double number = 0; ///< A constant, or the index of a placeholder.
  poplar::Type type{};
};

const Expr _1{Expr::PlaceHolder, {}, 0}, _2{Expr::PlaceHolder, {}, 1}, _3{Expr::PlaceHolder, {}, 2},
    _4{Expr::PlaceHolder, {}, 3};
inline Expr Const(double value) { return {Expr::Const, {}, value}; }
inline Expr Cast(const Expr &a, poplar::Type type) { return {Expr::Cast, {a}, 0, type}; }
inline Expr Exp(const Expr &a) { return {Expr::Exp, {a}}; }
inline Expr Inv(const Expr &a) { return {Expr::Inv, {a}}; }
inline Expr Log(const Expr &a) { return {Expr::Log, {a}}; }
inline Expr Tanh(const Expr &a) { return {Expr::Tanh, {a}}; }
inline Expr IsFinite(const Expr &a) { return {Expr::IsFinite, {a}}; }
inline Expr Add(const Expr &a, const Expr &b) { return {Expr::Add, {a, b}}; }
inline Expr Sub(const Expr &a, const Expr &b) { return {Expr::Sub, {a, b}}; }
inline Expr Mul(const Expr &a, const Expr &b) { return {Expr::Mul, {a, b}}; }
inline Expr Max(const Expr &a, const Expr &b) { return {Expr::Max, {a, b}}; }
inline Expr Min(const Expr &a, const Expr &b) { return {Expr::Min, {a, b}}; }
inline Expr Divide(const Expr &a, const Expr &b) { return {Expr::Divide, {a, b}}; }
inline Expr BitwiseOr(const Expr &a, const Expr &b) { return {Expr::BitwiseOr, {a, b}}; }
inline Expr BitwiseXor(const Expr &a, const Expr &b) { return {Expr::BitwiseXor, {a, b}}; }
inline Expr Shr(const Expr &a, const Expr &b) { return {Expr::Shr, {a, b}}; }
inline Expr And(const Expr &a, const Expr &b) { return {Expr::And, {a, b}}; }
inline Expr Equal(const Expr &a, const Expr &b) { return {Expr::Equal, {a, b}}; }
inline Expr Gt(const Expr &a, const Expr &b) { return {Expr::Gt, {a, b}}; }
inline Expr Gte(const Expr &a, const Expr &b) { return {Expr::Gte, {a, b}}; }
/// `c ? a : b`
inline Expr Select(const Expr &a, const Expr &b, const Expr &c) {
  return {Expr::Select, {a, b, c}};
}

} // namespace expr

enum class Operation { ADD, MAX, LOGICAL_OR };

poplar::Tensor map(poplar::Graph &graph, const expr::Expr &expression,
                   const std::vector<poplar::Tensor> &inputs, poplar::program::Sequence &prog,
                   const poplar::DebugContext & = {});
/// Stricter than PopLibs: the expression must be one operation, or one that it would fuse.
void mapInPlace(poplar::Graph &graph, const expr::Expr &expression,
                const std::vector<poplar::Tensor> &inputs, poplar::program::Sequence &prog,
                const poplar::DebugContext & = {});
poplar::Tensor cast(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Type &type,
                    poplar::program::Sequence &prog, const poplar::DebugContext & = {});
void iota(poplar::Graph &graph, const poplar::Tensor &out, unsigned first,
          poplar::program::Sequence &prog, const poplar::DebugContext & = {});
void iota(poplar::Graph &graph, const poplar::Tensor &out, int first,
          poplar::program::Sequence &prog, const poplar::DebugContext & = {});
poplar::Tensor reduce(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Type &outType,
                      const std::vector<std::size_t> &dims, Operation operation,
                      poplar::program::Sequence &prog, const poplar::DebugContext & = {});

// Stricter than PopLibs: these slice single rows of a matrix from createSliceableTensor, which it
// does not have to rearrange, and an offset must be in range.
class SlicePlan {};
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type,
                                     const standin::Shape &shape, const standin::Shape &dims,
                                     const standin::Shape &sizes, std::size_t minGrainSize = 0,
                                     const poplar::DebugContext & = {});
poplar::Tensor dynamicSlice(poplar::Graph &graph, const poplar::Tensor &table,
                            const poplar::Tensor &offset, const standin::Shape &dims,
                            const standin::Shape &sizes, poplar::program::Sequence &prog,
                            const poplar::DebugContext & = {});
void dynamicUpdate(poplar::Graph &graph, const poplar::Tensor &table, const poplar::Tensor &row,
                   const poplar::Tensor &offset, const standin::Shape &dims,
                   const standin::Shape &sizes, poplar::program::Sequence &prog,
                   const poplar::DebugContext & = {});
poplar::Tensor multiSlice(poplar::Graph &graph, const poplar::Tensor &table,
                          const poplar::Tensor &offsets, const standin::Shape &dims,
                          const standin::Shape &sizes, poplar::program::Sequence &prog,
                          const SlicePlan &, const poplar::OptionFlags &,
                          const poplar::DebugContext & = {});

} // namespace popops
