// Block-sparse operations for Poplar programs. Nothing here depends on PopART or Python.
//
// Values are [batch, blocks, height, width], and dense operands [batch, groups, rows, columns], all
// half or all float. Slots of values outside the mask may hold anything on input, and are zero on
// output. No function writes to an operand or returns a view of one. Bad arguments throw
// std::invalid_argument. The graph needs the codelets of popops and poplin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <poplar/DebugContext.hpp>
#include <poplar/Graph.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/Program.hpp>
#include <poplar/Tensor.hpp>
#include <poplar/Type.hpp>

#include "../core/layout_view.hpp"
#include "../core/sub_block_mask.hpp"

namespace poplin {
class PlanningCache;
} // namespace poplin

namespace popsparse_py {

/// PopLibs' form of a block mask. Groups are stacked, so `blockRows` counts all of them.
struct BlockMask {
  std::int64_t blockHeight, blockWidth;
  std::int64_t blockRows, blockCols;
  std::vector<std::uint8_t> sparsity; ///< [blockRows][blockCols]: non-zero where a block is stored.
  SubBlockMask subBlockMask = SubBlockMask::None;
  std::int64_t groups = 1;
};

/// Which elements are kept. Copies share their data.
class Layout {
public:
  /// From the numbers that Python's `Layout.to_tensor()` gives.
  explicit Layout(std::vector<std::int32_t> words);
  static Layout fromBlockMask(const BlockMask &mask);

  const LayoutView &view() const { return view_; }

private:
  std::shared_ptr<const std::vector<std::int32_t>> words_;
  LayoutView view_;
};

struct Options {
  /// Splits the work into passes whose temporaries fit in this many bytes over all tiles. A pass is
  /// never less than one block row or column of one sample. 0 is a quarter of the target's memory.
  std::size_t maxTemporaryBytes = 0;
  /// For poplin. Unless it is set here, availableMemoryProportion follows the bound.
  poplar::OptionFlags matMulOptions = {};
  poplin::PlanningCache *planningCache = nullptr;
};

struct Product {
  bool transpose = false;  ///< The transpose of the sparse matrix takes its place.
  bool denseFirst = false; ///< dense x sparse, rather than sparse x dense.
};

/// The values of `a` x `b` at the kept elements.
poplar::Tensor sampledMatMul(poplar::Graph &graph, const Layout &layout, const poplar::Tensor &a,
                             const poplar::Tensor &b, poplar::program::Sequence &prog,
                             const Options &options = {}, const poplar::DebugContext &debug = {});

/// The product of a sparse matrix and a dense one.
poplar::Tensor sparseMatMul(poplar::Graph &graph, const Layout &layout,
                            const poplar::Tensor &values, const poplar::Tensor &dense,
                            Product product, poplar::program::Sequence &prog,
                            const Options &options = {}, const poplar::DebugContext &debug = {});

/// Over the kept elements of each row. Minus infinity counts as masked; an empty row gives zeros.
poplar::Tensor softmax(poplar::Graph &graph, const Layout &layout, const poplar::Tensor &values,
                       poplar::program::Sequence &prog, const Options &options = {},
                       const poplar::DebugContext &debug = {});

/// The gradient of softmax's input, from its output and the gradient of that.
poplar::Tensor softmaxGrad(poplar::Graph &graph, const Layout &layout,
                           const poplar::Tensor &probabilities, const poplar::Tensor &grad,
                           poplar::program::Sequence &prog, const Options &options = {},
                           const poplar::DebugContext &debug = {});

/// A copy of `values` with `fill` in the slots outside the mask.
poplar::Tensor applyMask(poplar::Graph &graph, const Layout &layout, const poplar::Tensor &values,
                         float fill, poplar::program::Sequence &prog, const Options &options = {},
                         const poplar::DebugContext &debug = {});

/// The operands of attention. A mask that is left invalid hides nothing.
struct Attention {
  poplar::Tensor q;  ///< [batch, heads, rows, depth], for a layout of 1 or `heads` groups.
  poplar::Tensor k;  ///< [batch, keyHeads, columns, depth], where keyHeads divides heads.
  poplar::Tensor v;  ///< [batch, keyHeads, columns, valueDepth]
  float scale = 1;   ///< Of the products. Most models use 1 / sqrt(depth).
  float softcap = 0; ///< If not 0, a score s becomes softcap * tanh(s / softcap).
  /// Bool [batch, columns]. Keys and values where it is false are ignored, even if NaN.
  poplar::Tensor keyMask = {};
  /// Int [batch, rows] and [batch, columns]. A query sees only the keys of its own segment.
  poplar::Tensor querySegments = {}, keySegments = {};
  /// Int [batch, heads, rows, n]. A query sees only the blocks of keys that it lists, in any order.
  /// This saves no work: all of the layout's scores are computed, and the others are then masked.
  poplar::Tensor selection = {};
  std::size_t selectionWidth = 1; ///< The keys in each of those blocks.
  float dropout = 0;              ///< The probability of dropping a weight, from 0 to 0.999.
  /// Int [2], not negative, with dropout. Draw it anew for each step. Zeros turn dropout off.
  poplar::Tensor seed = {};
};

struct Attended {
  poplar::Tensor out; ///< [batch, heads, rows, valueDepth], zero for a query that sees no key.
  /// Float [batch, heads, rows, 2]: a row's peak score, and the logarithm of its sum of
  /// exp(score - peak). They add up to its log-sum-exp, which is minus infinity for an empty row.
  poplar::Tensor lse;
};

/// softmax(scores) x v over the kept elements, without ever holding all the scores. A key or value
/// that is not finite makes NaN of the rows that attend to it, and of no other.
Attended attention(poplar::Graph &graph, const Layout &layout, const Attention &inputs,
                   poplar::program::Sequence &prog, const Options &options = {},
                   const poplar::DebugContext &debug = {});

struct AttentionGradients {
  poplar::Tensor q, k, v;
};

/// Computes the probabilities again, from `Attended::lse`. `gradLse` is that of the log-sum-exp, as
/// float [batch, heads, rows]. It or `gradOut` may be invalid, which means zeros.
AttentionGradients attentionGrad(poplar::Graph &graph, const Layout &layout,
                                 const Attention &inputs, const poplar::Tensor &lse,
                                 const poplar::Tensor &gradOut, const poplar::Tensor &gradLse,
                                 poplar::program::Sequence &prog, const Options &options = {},
                                 const poplar::DebugContext &debug = {});

struct MaskTensor {
  /// The storage index of each stored block that touches the diagonal.
  std::vector<std::int64_t> diagBlocks;
  /// [blockHeight * blockWidth] for each of them. Blocks with equal tiles share one constant.
  std::vector<poplar::Tensor> maskBlocks;
  /// For each row of all groups: it has stored blocks, and all their elements are masked.
  std::vector<std::uint8_t> emptyRows;
};

/// The port of PopLibs' bsCreateMaskTensor. `mask` must name a triangle.
MaskTensor createMaskTensor(poplar::Graph &graph, const BlockMask &mask, float maskedValue,
                            float unmaskedValue, const poplar::Type &type,
                            const poplar::DebugContext &debug = {});

} // namespace popsparse_py
