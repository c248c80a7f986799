// Interprets a `score_mod`'s instructions, each for a strip of queries against a few keys at once,
// so that choosing the operation costs little and all values stay in L1.
#pragma once

#include "strip.hpp"

namespace popsparse_py::cpu {
namespace {

class ScoreProgram {
  using V = Vec<float>;
  using Op = ScoreInstruction::Op;

public:
  explicit ScoreProgram(const Head &head)
      : head_(head), code_(head.problem.instructions), count_(head.problem.instructionCount),
        slots_(count_ * kKeys * kWidth), values_(count_) {}

  bool exists() const { return count_ > 0; }

  /// `scores` are the scaled products of the panel that starts at `firstQuery`.
  __attribute__((noinline)) void apply(const KeyChunk &chunk, const Strip &strip, Index firstQuery,
                                       float *scores) const {
    for (const Range range : strip)
      chunk.forEachRun(range, [&](Range run) {
        for (Index n = run.begin; n < run.end; n += kKeys) {
          const Rows own = {scores + n * kPanelStride<float> + strip.lane, kPanelStride<float>};
          const Place place = {own, firstQuery + strip.lane, chunk.keys[n],
                               lesser(kKeys, run.end - n)};
          for (Index at = 0; at < count_; ++at) {
            const Rows slot = {slots_ + at * kKeys * kWidth, kWidth};
            values_[at] = execute(code_[at], place, at + 1 < count_ ? slot : own);
          }
        }
      });
  }

private:
  static constexpr Index kKeys = 16, kWidth = kStrip<float>;

  /// [key][query]. The stride is 0 for what does not depend on the key.
  struct Rows {
    float *data;
    Index stride;
  };
  struct Place {
    Rows scores;
    Index query, key, keys;
  };

  template <class F, class... From>
  static POPSPARSE_INLINE Rows map(Index keys, Rows to, const F &f, From... from) {
    for (Index n = 0; n < keys; ++n)
      forEachVector<float>([&](int, Index lane) {
        store(to.data + n * to.stride + lane, f(load(from.data + n * from.stride + lane)...));
      });
    return to;
  }

  static Rows repeat(const float *numbers, Index stride, Index keys, Rows to) {
    for (Index n = 0; n < (stride ? keys : 1); ++n)
      forEachVector<float>([&](int, Index lane) {
        store(to.data + n * to.stride + lane, splat(numbers[n * stride]));
      });
    return {to.data, stride ? to.stride : 0};
  }

  /// A table is padded, so a window that has to be moved into it is wholly masked.
  static Rows diagonals(float *table, Index size, Index start, Index keys, Rows to) {
    if (start - (keys - 1) >= 0 && start + kWidth <= size)
      return {table + start, -1};
    for (Index n = 0; n < keys; ++n)
      std::copy_n(table + clamped(start - n, 0, size - kWidth), kWidth, to.data + n * to.stride);
    return to;
  }

  static Rows lookUp(const float *table, Index size, Rows from, Index keys, Rows to) {
    const V last = splat(float(size - 1));
    return map(
        keys, to,
        [=](V x) {
          const V inside = larger(x > last ? last : x, V{});
          const IntVec<float> places = __builtin_convertvector(inside, IntVec<float>);
#if defined(__AVX512F__)
          return V(_mm512_mask_i32gather_ps(V{}, __mmask16(-1), __m512i(places), table, 4));
#else
          V found = {};
          for (int lane = 0; lane < kLanes<float>; ++lane)
            found[lane] = table[places[lane]];
          return found;
#endif
        },
        from);
  }

  /// Returns where the result lies, which for arithmetic is `to`.
  Rows execute(const ScoreInstruction &step, const Place &place, Rows to) const {
    const Tensor &table = step.table;
    const Index keys = place.keys, size = table.size[3];
    float *const row =
        static_cast<float *>(table.data) + matrixOf(table, head_.batch, head_.head).offset;
    const auto unary = [&](const auto &f) { return map(keys, to, f, values_[step.a]); };
    const auto binary = [&](const auto &f) {
      return map(keys, to, f, values_[step.a], values_[step.b]);
    };
    const V one = splat(1.0f), none = {}, number = splat(step.number);
    switch (step.op) {
    case Op::Score:
      return place.scores;
    case Op::Constant:
      return repeat(&step.number, 0, keys, to);
    case Op::ByKey:
      return repeat(row + place.key * table.stride[3], table.stride[3], keys, to);
    case Op::ByQuery:
      return {row + place.query, 0};
    case Op::ByDistance:
      return diagonals(row, size, size / 2 + place.query - place.key, keys, to);
    case Op::LookUp:
      return lookUp(row, size, values_[step.a], keys, to);
    case Op::Position:
      return unary([=](V x) {
        const V place = x < 0 ? x + number : x;
        return ((place >= 0) & (place < number)) ? place : splat(__builtin_nanf(""));
      });
    case Op::Add:
      return binary([](V a, V b) { return a + b; });
    case Op::Subtract:
      return binary([](V a, V b) { return a - b; });
    case Op::Multiply:
      return binary([](V a, V b) { return a * b; });
    case Op::Divide:
      return binary([](V a, V b) { return a / b; });
    case Op::Maximum:
      return binary([](V a, V b) { return ((a > b) | (a != a)) ? a : b; });
    case Op::Minimum:
      return binary([](V a, V b) { return ((a < b) | (a != a)) ? a : b; });
    case Op::Less:
      return binary([=](V a, V b) { return a < b ? one : none; });
    case Op::LessOrEqual:
      return binary([=](V a, V b) { return a <= b ? one : none; });
    case Op::Unequal:
      return binary([=](V a, V b) { return a != b ? one : none; });
    case Op::Where:
      return map(
          keys, to, [](V holds, V a, V b) { return holds != 0 ? a : b; }, values_[step.a],
          values_[step.b], values_[step.c]);
    case Op::Floor:
      return unary([](V x) {
        const V nearest = x + 0x1.8p23f - 0x1.8p23f;
        return nearest > x ? nearest - 1 : nearest;
      });
    case Op::Exp: // as a square, since `exponential` stops short of the range of a float
      return unary([](V x) {
        const V root = exponential<float>(larger(splat(-200.0f), x > 100 ? splat(100.0f) : x) / 2);
        return root * root;
      });
    case Op::Tanh:
      return unary([](V x) { return hyperbolicTangent<float>(x); });
    }
    return to;
  }

  const Head &head_;
  const ScoreInstruction *const code_;
  const Index count_;
  const Buffer<float> slots_;
  const Buffer<Rows> values_;
};

} // namespace
} // namespace popsparse_py::cpu
