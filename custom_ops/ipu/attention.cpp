// Fused attention. Scores exist only for one pass, and in float.
//
// The forward pass, and the gradient of the queries, go over block rows. The gradients of keys and
// values go over block columns: summing them row by row would take a float copy of each.
#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include <popops/Encoding.hpp>

#include "dropout.hpp"
#include "sweep.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using popops::Operation;
using std::size_t;
namespace pe = popops::expr;
using Limits = std::numeric_limits<float>;

// Masks are arithmetic, since a Select is a branch for each score. They are finite, since PopLibs
// fuses no expression that holds an infinity. A key that is not finite gets the score kSpoilt,
// which shows in the peak of each row that attends to it. Any mask outweighs that, and all of them
// together do not overflow.
constexpr float kSpoilt = 0x1p124f, kMasked = -4 * kSpoilt, kLeastPeak = -2 * kSpoilt;

// The places of a sweep's operands. Those from `Lse` on are for gradients.
enum Operand {
  Q,
  K,
  V,
  KeyBias,
  QuerySegments,
  KeySegments,
  QueryCodes,
  KeyCodes,
  Selection,
  KeyBlocks,
  Lse,
  GradOut,
  RowTerms
};

// Float [batch, keyHeads, columns, 1]: 0, kSpoilt, or kMasked where the key mask hides the key.
Tensor biasOfKeys(const Builder &builder, const Attention &inputs) {
  const Tensor bias = builder.reduce(inputs.k, {3}, Operation::ADD);
  builder.mapInPlace(
      pe::Select(pe::Const(0.0f), pe::_3, pe::IsFinite(pe::Add(pe::_1, pe::_2))),
      {bias, builder.reduce(inputs.v, {3}, Operation::ADD), builder.scalar(kSpoilt)});
  if (inputs.keyMask.valid())
    builder.fillMasked(bias, inputs.keyMask.reshape({bias.dim(0), 1, bias.dim(2), 1}), kMasked);
  return bias;
}

// What all passes share. It turns [batch, heads, length, n] into tables of strips, in which heads
// that have one layout count as samples.
class Problem {
public:
  Problem(const Builder &builder, const Layout &layout, const Attention &inputs)
      : inputs(inputs), builder_(builder), layout_(layout.view()),
        folded_(layout_.groups == 1 ? inputs.k.dim(1) : 1), keyBias_(biasOfKeys(builder, inputs)) {
    if (inputs.dropout)
      dropout.emplace(builder, inputs);
    if (inputs.selection.valid())
      keyBlocks_ = blocksOfKeys();
  }

  Tensor ofQueries(const Tensor &x) const { return of(x, inputs.q, layout_.blockHeight); }
  Tensor ofKeys(const Tensor &x) const { return of(x, inputs.k, layout_.blockWidth); }

  /// A new table in the form of another, with rows of `n`.
  Tensor like(const Tensor &table, const poplar::Type &type, size_t n) const {
    return builder_.variable(type, {table.dim(0), table.dim(1), table.dim(2), n});
  }

  /// The reverse of `ofQueries` or `ofKeys`, for `tokens`, which is q or k.
  Tensor joined(const Tensor &table, const Tensor &tokens) const {
    return joinStrips(table, tokens.dim(1) / folded_, tokens.dim(2))
        .reshape({tokens.dim(0), tokens.dim(1), tokens.dim(2), table.dim(3)});
  }

  /// With no results yet. `forGradients` are tables of the queries.
  Sweep sweep(Axis axis, const Tensors &forGradients = {}) const {
    const By queries = axis == Axis::Rows ? By::Line : By::Crossing;
    const By keys = axis == Axis::Rows ? By::Crossing : By::Line;
    const size_t height = layout_.blockHeight, width = layout_.blockWidth;
    const size_t depth = std::max(inputs.q.dim(3), inputs.v.dim(3));
    const size_t grids = (forGradients.empty() ? 2 : inputs.softcap ? 4 : 3) + (dropout ? 2 : 0);
    // Beside the grids: a mask on their tiles, a product's copy of the strips, and its partials.
    size_t perSlot =
        height * width * (grids * sizeof(float) + 1) +
        (axis == Axis::Rows ? width : height) * depth * builder_.bytesOf(inputs.q.elementType());
    if (keyBlocks_.valid()) // both sides of a comparison, and its result
      perSlot += height * keyBlocks_.dim(2) * inputs.selection.dim(3) * (2 * sizeof(int) + 1);
    const auto scoresFor = [=, &q = inputs.q](size_t groups, size_t length) {
      const size_t rows = height * (axis == Axis::Rows ? 1 : length);
      const size_t columns = width * (axis == Axis::Rows ? length : 1);
      return GroupedProduct{q.elementType(), poplar::FLOAT, groups, rows, q.dim(3), columns};
    };
    const Allocate forQueries = [=](const Builder &build, size_t groups, size_t length) {
      return build.leftOperand(scoresFor(groups, length));
    };
    const Allocate forKeys = [=](const Builder &build, size_t groups, size_t length) {
      return flipped(build.rightOperand(scoresFor(groups, length)));
    };
    Sweep sweep{linesOf(layout_, axis, inputs.q.dim(1) / folded_, inputs.k.dim(1) / folded_),
                {{ofQueries(inputs.q), queries, forQueries},
                 {ofKeys(inputs.k), keys, forKeys},
                 {ofKeys(inputs.v), keys},
                 {ofKeys(keyBias_), keys},
                 {ofQueries(inputs.querySegments), queries},
                 {ofKeys(inputs.keySegments), keys},
                 {ofQueries(dropout ? dropout->queryCodes : Tensor()), queries},
                 {ofKeys(dropout ? dropout->keyCodes : Tensor()), keys},
                 {ofQueries(inputs.selection), queries},
                 {keyBlocks_, keys}},
                {},
                (axis == Axis::Rows ? height : width) * depth * 2 * sizeof(float),
                perSlot,
                inputs.querySegments.valid()};
    for (const Tensor &table : forGradients)
      sweep.operands.push_back({table, queries});
    return sweep;
  }

  const Attention &inputs;
  std::optional<Dropout> dropout;

private:
  // `x` may also be invalid, or have one number for each token, with or without heads.
  Tensor of(const Tensor &x, const Tensor &tokens, size_t size) const {
    if (!x.valid())
      return x;
    const size_t batch = tokens.dim(0), heads = tokens.dim(1), length = tokens.dim(2);
    const size_t rank = x.shape().size(), n = rank == 4 ? x.dim(3) : 1;
    const Tensor full = rank == 2 ? x.reshape({batch, 1, length}).broadcast(heads, 1) : x;
    return builder_.strips(full.reshape({batch * folded_, heads / folded_, length, n}), size);
  }

  // A table of the selection's block for each run of keys, where no run leaves either kind of
  // block.
  Tensor blocksOfKeys() const {
    const size_t width = layout_.blockWidth, run = std::gcd(width, inputs.selectionWidth);
    const size_t lines = layout_.gridCols();
    const Tensor blocks = builder_.variable(poplar::INT, {1, lines, width / run, 1});
    popops::iota(builder_.graph, blocks.flatten(), 0, builder_.prog, builder_.debug);
    builder_.mapInPlace(pe::Divide(pe::_1, pe::Const(int(inputs.selectionWidth / run))), {blocks});
    return blocks.broadcast(inputs.k.dim(1) / folded_, 1);
  }

  const Builder &builder_;
  const LayoutView &layout_;
  size_t folded_;
  Tensor keyBias_, keyBlocks_;
};

// A pass as matrices, [groups, queries, keys]. One side is a line, and the other its slots.
class Grid {
public:
  Grid(const Builder &build, const Pass &pass, Axis axis, const Problem &problem)
      : build_(build), pass_(pass), axis_(axis), problem_(problem), inputs_(problem.inputs) {
    // A weight of zero would not hide a NaN.
    const Tensor isPlain = build.map(pe::Equal(pe::_1, pe::Const(0.0f)), {at(KeyBias)});
    build.fillMasked(at(K), isPlain, 0);
    build.fillMasked(at(V), isPlain, 0);
  }

  bool has(Operand operand) const { return pass_.in[operand].valid(); }
  Tensor at(Operand operand) const { return stacked(pass_.in[operand]); }

  Tensor scores() {
    const Tensor products = build_.multiply(at(Q), flipped(at(K)), poplar::FLOAT);
    if (inputs_.softcap) {
      build_.mapInPlace(
          pe::Tanh(pe::Mul(pe::Mul(pe::_1, pe::_2), pe::_3)),
          {products, build_.scalar(inputs_.scale), build_.scalar(1 / inputs_.softcap)});
      tanh_ = products;
    }
    const Tensor grid = scaledAndMasked(products);
    build_.mapInPlace(pe::Add(pe::_1, pe::_2), {grid, flipped(at(KeyBias))});
    if (has(Selection))
      maskUnselected(grid);
    return grid;
  }

  Tensor probabilities() {
    const Tensor grid = scores(), logSums = at(Lse).slice(1, 2, 2);
    // In two parts, since a large peak would swallow the other. An empty row's is minus infinity.
    build_.mapInPlace(pe::Sub(pe::_1, pe::_2), {grid, at(Lse).slice(0, 1, 2)});
    // A product of another shape may round a score to above its peak.
    build_.mapInPlace(pe::Exp(pe::Min(pe::_1, pe::Const(0.0f))), {grid});
    const auto reciprocal = pe::Exp(pe::Sub(pe::Const(0.0f), pe::_1));
    const auto isEmpty = pe::Gt(pe::Const(kLeastPeak), pe::_1);
    build_.mapInPlace(
        pe::Mul(pe::_1, pe::_2),
        {grid, build_.map(pe::Select(pe::Const(0.0f), reciprocal, isEmpty), {logSums})});
    return grid;
  }

  /// In place, with the same mask for every grid of the pass.
  void applyDropout(const Tensor &grid) {
    if (!problem_.dropout)
      return;
    if (!factors_.valid())
      factors_ = problem_.dropout->factors(build_, at(QueryCodes), flipped(at(KeyCodes)));
    build_.mapInPlace(pe::Mul(pe::_1, pe::_2), {grid, factors_});
  }

  Tensor gradOfProbabilities() {
    const Tensor grad = build_.multiply(at(GradOut), flipped(at(V)), poplar::FLOAT);
    applyDropout(grad);
    return grad;
  }

  /// Overwrites `grad`, that of the probabilities. `means` has its weighted mean for each query.
  Tensor gradOfProducts(const Tensor &probabilities, const Tensor &grad,
                        const Tensor &means) const {
    build_.mapInPlace(pe::Sub(pe::_1, pe::_2), {grad, means});
    if (inputs_.softcap)
      build_.mapInPlace(pe::Mul(pe::_1, pe::Sub(pe::Const(1.0f), pe::Mul(pe::_2, pe::_2))),
                        {grad, tanh_});
    build_.mapInPlace(pe::Mul(pe::Mul(pe::_1, pe::_2), pe::_3),
                      {grad, probabilities, build_.scalar(inputs_.scale)});
    return build_.cast(grad, inputs_.q.elementType());
  }

private:
  // The layout and the segments give each score a ceiling: kSpoilt, or else kMasked.
  Tensor scaledAndMasked(const Tensor &products) const {
    const Tensor scale = build_.scalar(inputs_.softcap ? inputs_.softcap : inputs_.scale);
    const auto scaled = pe::Mul(pe::_1, pe::_2);
    if (!pass_.kept.valid())
      return build_.map(scaled, {products, scale});
    const Tensor kept = axis_ == Axis::Rows ? sideBySide(pass_.kept) : stacked(pass_.kept);
    if (has(QuerySegments))
      build_.mapInPlace(pe::And(pe::_1, pe::_2),
                        {kept, build_.map(pe::Equal(pe::_1, pe::_2),
                                          {at(QuerySegments), flipped(at(KeySegments))})});
    const auto ceiling = pe::Add(pe::Mul(pe::_3, pe::Const(kSpoilt - kMasked)), pe::Const(kMasked));
    const Tensors operands{products, scale, build_.cast(kept, poplar::FLOAT)};
    if (inputs_.softcap)
      return build_.map(pe::Min(scaled, ceiling), operands);
    build_.mapInPlace(pe::Min(scaled, ceiling), operands);
    return products;
  }

  void maskUnselected(const Tensor &grid) const {
    const size_t groups = grid.dim(0), queries = grid.dim(1), runs = at(KeyBlocks).dim(1);
    const Tensor matches =
        build_.map(pe::Equal(pe::_1, pe::_2),
                   {at(Selection).reshape({groups, queries, 1, inputs_.selection.dim(3)}),
                    at(KeyBlocks).reshape({groups, 1, runs, 1})});
    const Tensor bias = build_.map(
        pe::Mul(pe::Sub(pe::Const(1.0f), pe::Cast(pe::_1, poplar::FLOAT)), pe::Const(kMasked)),
        {build_.reduce(matches, {3}, Operation::LOGICAL_OR)});
    build_.mapInPlace(pe::Add(pe::_1, pe::_2),
                      {grid.reshape({groups, queries, runs, grid.dim(2) / runs}), bias});
  }

  const Builder &build_;
  const Pass &pass_;
  Axis axis_;
  const Problem &problem_;
  const Attention &inputs_;
  Tensor tanh_, factors_;
};

// The result, and the peaks followed by the logarithms of the sums.
Tensors attend(const Builder &build, const Pass &pass, const Problem &problem) {
  Grid grid(build, pass, Axis::Rows, problem);
  const poplar::Type type = problem.inputs.q.elementType();
  const Tensor weights = grid.scores(), peaks = build.reduce(weights, {2}, Operation::MAX);
  // An empty row then has weights of 0, while the sum of any other is at least 1.
  build.mapInPlace(pe::Max(pe::_1, pe::Const(kLeastPeak)), {peaks});
  build.mapInPlace(pe::Sub(pe::_1, pe::_2), {weights, peaks});
  build.mapInPlace(pe::Exp(pe::_1), {weights});
  const Tensor sums = build.reduce(weights, {2}, Operation::ADD);
  build.mapInPlace(pe::Select(pe::_3, pe::_1, pe::Gt(pe::_2, pe::Const(kSpoilt / 2))),
                   {sums, peaks, build.scalar(Limits::quiet_NaN())});
  grid.applyDropout(weights);
  // Dividing afterwards is less work, and keeps a long row's weights within the range of half.
  const Tensor out = build.multiply(build.cast(weights, type), grid.at(V), poplar::FLOAT);
  // Poplar can be told to stop at a division by 0, or at its logarithm.
  const auto isEmpty = pe::Equal(pe::_1, pe::Const(0.0f));
  const auto nonZero = pe::Select(pe::Const(1.0f), pe::_1, isEmpty);
  build.mapInPlace(pe::Mul(pe::_1, pe::_2), {out, build.map(pe::Inv(nonZero), {sums})});
  build.mapInPlace(pe::Select(pe::_2, pe::Log(nonZero), isEmpty),
                   {sums, build.scalar(-Limits::infinity())});
  return {build.cast(out, type), poplar::concat(peaks, sums, 1)};
}

// The gradient of q, and the means. `RowTerms` is the gradient of lse, if it has one.
Tensors gradientsOfRows(const Builder &build, const Pass &pass, const Problem &problem) {
  Grid grid(build, pass, Axis::Rows, problem);
  const Tensor probabilities = grid.probabilities(), grad = grid.gradOfProbabilities();
  const Tensor means =
      build.reduce(build.map(pe::Mul(pe::_1, pe::_2), {probabilities, grad}), {2}, Operation::ADD);
  if (grid.has(RowTerms)) // that of an empty row's minus infinity may well be NaN
    build.mapInPlace(
        pe::Select(pe::_1, pe::Sub(pe::_1, pe::_2), pe::Gt(pe::Const(kLeastPeak), pe::_3)),
        {means, grid.at(RowTerms), grid.at(Lse).slice(1, 2, 2)});
  const Tensor ofProducts = grid.gradOfProducts(probabilities, grad, means);
  return {build.multiply(ofProducts, grid.at(K), problem.inputs.q.elementType()), means};
}

// The gradients of k and v. `RowTerms` is the means.
Tensors gradientsOfColumns(const Builder &build, const Pass &pass, const Problem &problem) {
  Grid grid(build, pass, Axis::Columns, problem);
  const poplar::Type type = problem.inputs.q.elementType();
  const Tensor probabilities = grid.probabilities();
  const Tensor ofProducts =
      grid.gradOfProducts(probabilities, grid.gradOfProbabilities(), grid.at(RowTerms));
  const Tensor gradK = build.multiply(flipped(ofProducts), grid.at(Q), type);
  grid.applyDropout(probabilities);
  return {gradK, build.multiply(flipped(build.cast(probabilities, type)), grid.at(GradOut), type)};
}

Body bodyOf(Tensors (*compute)(const Builder &, const Pass &, const Problem &),
            const Problem &problem) {
  return [=, &problem](const Builder &build, const Pass &pass) {
    return compute(build, pass, problem);
  };
}

} // namespace

Attended attention(poplar::Graph &graph, const Layout &layout, const Attention &inputs,
                   poplar::program::Sequence &prog, const Options &options,
                   const poplar::DebugContext &debug) {
  checkAttention(layout, inputs);
  const Builder builder(graph, prog, options, debug);
  const Problem problem(builder, layout, inputs);
  Sweep sweep = problem.sweep(Axis::Rows);
  const Tensor queries = sweep.operands[Q].tensor;
  const Tensor out = problem.like(queries, queries.elementType(), inputs.v.dim(3));
  const Tensor lse =
      builder.variable(poplar::FLOAT, {queries.dim(0), queries.dim(1), 2, queries.dim(2)});
  sweep.results = {{out, By::Line}, {lse, By::Line, {}, -Limits::infinity()}};
  run(builder, layout.view(), sweep, bodyOf(attend, problem));
  return {problem.joined(out, inputs.q), problem.joined(transposed(lse), inputs.q)};
}

AttentionGradients attentionGrad(poplar::Graph &graph, const Layout &layout,
                                 const Attention &inputs, const Tensor &lse, const Tensor &gradOut,
                                 const Tensor &gradLse, poplar::program::Sequence &prog,
                                 const Options &options, const poplar::DebugContext &debug) {
  checkAttentionGrad(layout, inputs, lse, gradOut, gradLse);
  const Builder builder(graph, prog, options, debug);
  const Problem problem(builder, layout, inputs);
  const Tensor &q = inputs.q;
  const poplar::Type type = q.elementType();
  const Shape outShape{q.dim(0), q.dim(1), q.dim(2), inputs.v.dim(3)};
  const Tensor upstream = gradOut.valid() ? gradOut : builder.constant(type, outShape, 0);
  Tensors forGradients{problem.ofQueries(lse), problem.ofQueries(upstream),
                       problem.ofQueries(gradLse)};

  Sweep rows = problem.sweep(Axis::Rows, forGradients);
  const Tensor gradQ = problem.like(rows.operands[Q].tensor, type, q.dim(3));
  const Tensor means = problem.like(gradQ, poplar::FLOAT, 1);
  rows.results = {{gradQ, By::Line}, {means, By::Line}};
  run(builder, layout.view(), rows, bodyOf(gradientsOfRows, problem));

  forGradients.back() = means;
  Sweep columns = problem.sweep(Axis::Columns, forGradients);
  const Tensor gradK = problem.like(columns.operands[K].tensor, type, q.dim(3));
  const Tensor gradV = problem.like(gradK, type, inputs.v.dim(3));
  columns.results = {{gradK, By::Line}, {gradV, By::Line}};
  run(builder, layout.view(), columns, bodyOf(gradientsOfColumns, problem));
  return {problem.joined(gradQ, q), problem.joined(gradK, inputs.k),
          problem.joined(gradV, inputs.k)};
}

} // namespace popsparse_py
