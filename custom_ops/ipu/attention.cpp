// Fused attention. Scores exist only for one pass, and in float.
//
// The forward pass, and the gradient of the queries, go over block rows. The gradients of keys and
// values go over block columns: summing them row by row would take a float copy of each.
#include <algorithm>
#include <limits>

#include "sweep.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using popops::Operation;
using std::size_t;
namespace pe = popops::expr;
using Limits = std::numeric_limits<float>;

// Finite, since PopLibs fuses no expression that holds an infinity.
constexpr float kMaskedScore = Limits::lowest(), kLeastPeak = kMaskedScore / 2;

// The places of a sweep's operands. Those from `Lse` on are for gradients.
enum Operand { Q, K, V, KeyMask, QuerySegments, KeySegments, Lse, GradOut, RowTerms };

// Turns [batch, heads, length, n] into tables of strips. Heads that have one layout count as
// samples.
class Tables {
public:
  Tables(const Builder &builder, const Layout &layout, const Attention &inputs)
      : builder_(builder), layout_(layout.view()), inputs_(inputs),
        folded_(layout_.groups == 1 ? inputs.k.dim(1) : 1) {}

  Tensor ofQueries(const Tensor &x) const { return of(x, inputs_.q, layout_.blockHeight); }
  Tensor ofKeys(const Tensor &x) const { return of(x, inputs_.k, layout_.blockWidth); }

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
    const size_t depth = std::max(inputs_.q.dim(3), inputs_.v.dim(3));
    const size_t grids = forGradients.empty() ? 2 : inputs_.softcap ? 4 : 3;
    // Beside the grids: a mask on their tiles, a product's copy of the strips, and its partials.
    const size_t perSlot =
        height * width * (grids * sizeof(float) + 1) +
        (axis == Axis::Rows ? width : height) * depth * builder_.bytesOf(inputs_.q.elementType());
    Sweep sweep{linesOf(layout_, axis, inputs_.q.dim(1) / folded_, inputs_.k.dim(1) / folded_),
                {{ofQueries(inputs_.q), queries},
                 {ofKeys(inputs_.k), keys},
                 {ofKeys(inputs_.v), keys},
                 {ofKeys(inputs_.keyMask), keys},
                 {ofQueries(inputs_.querySegments), queries},
                 {ofKeys(inputs_.keySegments), keys}},
                {},
                (axis == Axis::Rows ? height : width) * depth * 2 * sizeof(float),
                perSlot,
                true};
    for (const Tensor &table : forGradients)
      sweep.operands.push_back({table, queries});
    return sweep;
  }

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

  const Builder &builder_;
  const LayoutView &layout_;
  const Attention &inputs_;
  size_t folded_;
};

Tensor flipped(const Tensor &matrices) { return matrices.dimShuffle({0, 2, 1}); }

// A pass as matrices, [groups, queries, keys]. One side is a line, and the other its slots.
class Grid {
public:
  Grid(const Builder &build, const Pass &pass, Axis axis, const Attention &inputs)
      : build_(build), pass_(pass), inputs_(inputs),
        kept_(axis == Axis::Rows ? sideBySide(pass.kept) : stacked(pass.kept)) {
    const auto both = pe::And(pe::_1, pe::_2);
    if (has(KeyMask)) {
      build.mapInPlace(both, {kept_, flipped(at(KeyMask))});
      // Hidden keys and values may be NaN, which a weight of zero would not hide.
      build.fillMasked(at(K), at(KeyMask), 0);
      build.fillMasked(at(V), at(KeyMask), 0);
    }
    if (has(QuerySegments))
      build.mapInPlace(both, {kept_, build.map(pe::Equal(pe::_1, pe::_2),
                                               {at(QuerySegments), flipped(at(KeySegments))})});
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
    return build_.map(
        pe::Select(pe::Mul(pe::_1, pe::_2), pe::Const(kMaskedScore), pe::_3),
        {products, build_.scalar(inputs_.softcap ? inputs_.softcap : inputs_.scale), kept_});
  }

  Tensor probabilities() {
    const Tensor grid = scores(), peaks = at(Lse).slice(0, 1, 2), logSums = at(Lse).slice(1, 2, 2);
    // An empty row's is minus infinity.
    build_.mapInPlace(pe::Select(pe::Const(0.0f), pe::_1, pe::Gt(pe::Const(kLeastPeak), pe::_1)),
                      {logSums});
    // One at a time, since a large peak would swallow the other part.
    build_.mapInPlace(pe::Sub(pe::_1, pe::_2), {grid, peaks});
    build_.mapInPlace(pe::Sub(pe::_1, pe::_2), {grid, logSums});
    // A product of another shape may round a score to above its peak.
    build_.mapInPlace(pe::Exp(pe::Select(pe::Const(0.0f), pe::_1, pe::Gt(pe::_1, pe::Const(0.0f)))),
                      {grid});
    return grid;
  }

  Tensor gradOfProbabilities() const {
    return build_.multiply(at(GradOut), flipped(at(V)), poplar::FLOAT);
  }

  /// Overwrites `grad`, that of the probabilities. `means` has its weighted mean for each query.
  Tensor gradOfProducts(const Tensor &probabilities, const Tensor &grad,
                        const Tensor &means) const {
    build_.mapInPlace(pe::Sub(pe::_1, pe::_2), {grad, means});
    if (inputs_.softcap)
      build_.mapInPlace(pe::Mul(pe::_1, pe::Sub(pe::Const(1.0f), pe::Mul(pe::_2, pe::_2))),
                        {grad, tanh_});
    const auto scaled = pe::Mul(pe::Mul(pe::_1, pe::_2), pe::_3);
    build_.mapInPlace(pe::Select(scaled, pe::Const(0.0f), pe::_4),
                      {grad, probabilities, build_.scalar(inputs_.scale), kept_});
    return build_.cast(grad, inputs_.q.elementType());
  }

private:
  const Builder &build_;
  const Pass &pass_;
  const Attention &inputs_;
  Tensor kept_, tanh_;
};

// The result, and the peaks followed by the logarithms of the sums.
Tensors attend(const Builder &build, const Pass &pass, const Attention &inputs) {
  Grid grid(build, pass, Axis::Rows, inputs);
  const poplar::Type type = inputs.q.elementType();
  const Tensor weights = grid.scores(), peaks = build.reduce(weights, {2}, Operation::MAX);
  // An empty row then has weights of 0, while the sum of any other is at least 1.
  build.mapInPlace(pe::Max(pe::_1, pe::Const(kLeastPeak)), {peaks});
  build.mapInPlace(pe::Sub(pe::_1, pe::_2), {weights, peaks});
  build.mapInPlace(pe::Exp(pe::_1), {weights});
  const Tensor sums = build.reduce(weights, {2}, Operation::ADD);
  // Dividing afterwards is less work, and keeps a long row's weights within the range of half.
  const Tensor out = build.multiply(build.cast(weights, type), grid.at(V), poplar::FLOAT);
  build.mapInPlace(pe::Mul(pe::_1, pe::_2),
                   {out, build.map(pe::Inv(pe::Max(pe::_1, pe::Const(1.0f))), {sums})});
  // Poplar can be told to stop at the logarithm of 0.
  const auto isEmpty = pe::Equal(pe::_1, pe::Const(0.0f));
  build.mapInPlace(
      pe::Select(pe::_2, pe::Log(pe::Select(pe::Const(1.0f), pe::_1, isEmpty)), isEmpty),
      {sums, build.scalar(-Limits::infinity())});
  return {build.cast(out, type), poplar::concat(peaks, sums, 1)};
}

// The gradient of q, and the means. `RowTerms` is the gradient of lse, if it has one.
Tensors gradientsOfRows(const Builder &build, const Pass &pass, const Attention &inputs) {
  Grid grid(build, pass, Axis::Rows, inputs);
  const Tensor probabilities = grid.probabilities(), grad = grid.gradOfProbabilities();
  const Tensor means =
      build.reduce(build.map(pe::Mul(pe::_1, pe::_2), {probabilities, grad}), {2}, Operation::ADD);
  if (grid.has(RowTerms))
    build.mapInPlace(pe::Sub(pe::_1, pe::_2), {means, grid.at(RowTerms)});
  const Tensor ofProducts = grid.gradOfProducts(probabilities, grad, means);
  return {build.multiply(ofProducts, grid.at(K), inputs.q.elementType()), means};
}

// The gradients of k and v. `RowTerms` is the means.
Tensors gradientsOfColumns(const Builder &build, const Pass &pass, const Attention &inputs) {
  Grid grid(build, pass, Axis::Columns, inputs);
  const poplar::Type type = inputs.q.elementType();
  const Tensor probabilities = grid.probabilities();
  const Tensor gradV =
      build.multiply(flipped(build.cast(probabilities, type)), grid.at(GradOut), type);
  const Tensor ofProducts =
      grid.gradOfProducts(probabilities, grid.gradOfProbabilities(), grid.at(RowTerms));
  return {build.multiply(flipped(ofProducts), grid.at(Q), type), gradV};
}

Body bodyOf(Tensors (*compute)(const Builder &, const Pass &, const Attention &),
            const Attention &inputs) {
  return
      [=, &inputs](const Builder &build, const Pass &pass) { return compute(build, pass, inputs); };
}

} // namespace

Attended attention(poplar::Graph &graph, const Layout &layout, const Attention &inputs,
                   poplar::program::Sequence &prog, const Options &options,
                   const poplar::DebugContext &debug) {
  checkAttention(layout, inputs);
  const Builder builder(graph, prog, options, debug);
  const Tables tables(builder, layout, inputs);
  Sweep sweep = tables.sweep(Axis::Rows);
  const Tensor queries = sweep.operands[Q].tensor;
  const Tensor out = tables.like(queries, queries.elementType(), inputs.v.dim(3));
  const Tensor lse =
      builder.variable(poplar::FLOAT, {queries.dim(0), queries.dim(1), 2, queries.dim(2)});
  sweep.results = {{out, By::Line}, {lse, By::Line, -Limits::infinity()}};
  run(builder, layout.view(), sweep, bodyOf(attend, inputs));
  return {tables.joined(out, inputs.q), tables.joined(transposed(lse), inputs.q)};
}

AttentionGradients attentionGrad(poplar::Graph &graph, const Layout &layout,
                                 const Attention &inputs, const Tensor &lse, const Tensor &gradOut,
                                 const Tensor &gradLse, poplar::program::Sequence &prog,
                                 const Options &options, const poplar::DebugContext &debug) {
  checkAttentionGrad(layout, inputs, lse, gradOut, gradLse);
  const Builder builder(graph, prog, options, debug);
  const Tables tables(builder, layout, inputs);
  const Tensor &q = inputs.q;
  const poplar::Type type = q.elementType();
  const Tensor upstream = gradOut.valid()
                              ? gradOut
                              : builder.constant(type, {q.dim(0), q.dim(1), 1, inputs.v.dim(3)}, 0)
                                    .broadcast(q.dim(2), 2);
  Tensors forGradients{tables.ofQueries(lse), tables.ofQueries(upstream),
                       tables.ofQueries(gradLse)};

  Sweep rows = tables.sweep(Axis::Rows, forGradients);
  const Tensor gradQ = tables.like(rows.operands[Q].tensor, type, q.dim(3));
  const Tensor means = tables.like(gradQ, poplar::FLOAT, 1);
  rows.results = {{gradQ, By::Line}, {means, By::Line}};
  run(builder, layout.view(), rows, bodyOf(gradientsOfRows, inputs));

  forGradients.back() = means;
  Sweep columns = tables.sweep(Axis::Columns, forGradients);
  const Tensor gradK = tables.like(columns.operands[K].tensor, type, q.dim(3));
  const Tensor gradV = tables.like(gradK, type, inputs.v.dim(3));
  columns.results = {{gradK, By::Line}, {gradV, By::Line}};
  run(builder, layout.view(), columns, bodyOf(gradientsOfColumns, inputs));
  return {tables.joined(gradQ, q), tables.joined(gradK, inputs.k), tables.joined(gradV, inputs.k)};
}

} // namespace popsparse_py
