// The kernels against plain loops, with no Python, so that they can run under an emulator of
// another processor. `make test-emulated` builds and runs this.
#include "../../custom_ops/cpu/instruction_sets.hpp"
#include "../../custom_ops/cpu/openmp.hpp"

#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>

using namespace popsparse_py;
using namespace popsparse_py::cpu;

extern "C" void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);

namespace {

std::mt19937 generator(0);
Index draw(Index low, Index high) { return low + Index(generator() % (high - low + 1)); }

using Formula = std::function<double(Index, Index)>;

/// [1, first, rows, cols], filled with multiples of 1/16 that every dtype holds exactly.
struct Array : Tensor {
  Array(DType type, Index first, Index rows, Index cols) : storage(first * rows * cols + 1) {
    static_cast<Tensor &>(*this) = {
        storage.data(), type, {1, first, rows, cols}, {0, rows * cols, cols, 1}};
    for (Index n = 0; n < first * rows * cols; ++n)
      set(n, float(draw(-16, 16)) / 16);
  }
  Array(DType type, Index rows, Index cols) : Array(type, 1, rows, cols) {}

  double operator()(Index row, Index col) const {
    const Index n = row * size[3] + col;
    if (dtype == DType::Float64)
      return storage[n];
    if (dtype == DType::Float32)
      return read<float>(n);
    const int bits = read<std::uint16_t>(n), mantissa = dtype == DType::Float16 ? 10 : 7;
    const int exponent = (bits & 0x7fff) >> mantissa, bias = dtype == DType::Float16 ? 15 : 127;
    const int digits = (bits & ((1 << mantissa) - 1)) + (exponent ? 1 << mantissa : 0);
    return std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - bias - mantissa);
  }

  Tensor transposed() const { return {data, dtype, {1, 1, size[3], size[2]}, {0, 0, 1, size[3]}}; }

private:
  template <class T> T read(Index n) const {
    T value;
    std::memcpy(&value, static_cast<const char *>(data) + n * sizeof value, sizeof value);
    return value;
  }
  template <class T> void write(Index n, T value) {
    std::memcpy(static_cast<char *>(data) + n * sizeof value, &value, sizeof value);
  }

  void set(Index n, float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, 4);
    const std::uint32_t half =
        value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    if (dtype == DType::Float64)
      write<double>(n, value);
    else if (dtype == DType::Float32)
      write(n, value);
    else
      write<std::uint16_t>(n, dtype == DType::Float16 ? half : bits >> 16);
  }

  std::vector<double> storage;
};

/// A random mask, with a tile of its own for each partial block.
struct Mask : Layout {
  Mask(Index rowCount, Index colCount, Index height, Index width, bool isDense = false)
      : slots(rowCount * colCount, -1) {
    rows = rowCount, cols = colCount, blockHeight = height, blockWidth = width;
    for (Index row = 0; row < gridRows(); ++row) {
      for (Index col = 0; col < gridCols(); ++col)
        if (isDense || draw(0, 2))
          addBlock(row, col);
      offsets.push_back(columns.size());
    }
    rowOffsets = offsets.data(), blockCols = columns.data(), tileIds = ids.data();
    tiles = pool.data(), transposedTiles = flipped.data(), scattered = !draw(0, 3);
  }

  /// The element's row in values seen as [blocks * height][width], or -1 if it is masked.
  Index slot(Index i, Index j) const { return slots[i * cols + j]; }
  double of(const Array &values, Index i, Index j) const {
    return slot(i, j) < 0 ? 0 : values(slot(i, j), j % blockWidth);
  }

private:
  void addBlock(Index row, Index col) {
    // No layout stores an empty block, so a single element never has a tile.
    const bool full = (draw(0, 1) || blockElements() == 1) && (row + 1) * blockHeight <= rows &&
                      (col + 1) * blockWidth <= cols;
    const Index start = numTiles * tileBytes() * 8;
    ids.push_back(full ? kFullTile : numTiles++);
    pool.resize(numTiles * tileBytes()), flipped.resize(pool.size());
    for (Index r = 0, i = row * blockHeight; r < blockHeight && i < rows; ++r, ++i)
      for (Index c = 0, j = col * blockWidth; c < blockWidth && j < cols; ++c, ++j) {
        if (!full && !draw(0, 2))
          continue;
        slots[i * cols + j] = columns.size() * blockHeight + r;
        const Index bit = start + r * blockWidth + c, other = start + c * blockHeight + r;
        if (!full)
          pool[bit / 8] |= 1 << bit % 8, flipped[other / 8] |= 1 << other % 8;
      }
    columns.push_back(col);
  }

  std::vector<Index> slots;
  std::vector<std::int32_t> offsets{0}, columns, ids;
  std::vector<std::uint8_t> pool, flipped;
};

Formula tabulate(Index rows, Index cols, const Formula &formula) {
  auto table = std::make_shared<std::vector<double>>();
  for (Index n = 0; n < rows * cols; ++n)
    table->push_back(formula(n / cols, n % cols));
  return [table, cols](Index i, Index j) { return (*table)[i * cols + j]; };
}

Formula flip(const Formula &a) {
  return [a](Index i, Index j) { return a(j, i); };
}

Formula product(Index rows, Index inner, Index cols, const Formula &a, const Formula &b) {
  return tabulate(rows, cols, [&](Index i, Index j) {
    double sum = 0;
    for (Index k = 0; k < inner; ++k)
      sum += a(i, k) * b(k, j);
    return sum;
  });
}

int failures = 0;

void checkOne(const InstructionSet &kernels, DType dtype, double tolerance) {
  const Index sides[] = {1, 2, 4, 7, 16, 32, 70};
  const Index m = draw(0, 3) ? draw(1, 100) : draw(1, 8), n = draw(1, 100),
              d = draw(0, 3) ? draw(1, 60) : draw(1, 4);
  const Mask mask(m, n, sides[draw(0, 6)], sides[draw(0, 6)]);
  const auto expect = [&](const char *what, Index rows, Index cols, const Formula &actual,
                          const Formula &wanted) {
    double largest = 1;
    for (Index e = 0; e < rows * cols; ++e)
      largest = std::max(largest, std::abs(wanted(e / cols, e % cols)));
    for (Index e = 0; e < rows * cols; ++e)
      if (!(std::abs(actual(e / cols, e % cols) - wanted(e / cols, e % cols)) <=
            tolerance * largest)) {
        std::printf("wrong %s: dtype %d, sizes %ld %ld %ld\n", what, int(dtype), m, n, d);
        ++failures;
        return;
      }
  };
  const auto sparse = [&](const Array &values) {
    return [&](Index i, Index j) { return mask.of(values, i, j); };
  };
  const auto softmax = [&](const Formula &scores, double scale) {
    const Formula e = tabulate(m, n, [&](Index i, Index j) {
      return mask.slot(i, j) < 0 ? 0 : std::exp(scale * scores(i, j));
    });
    const Formula sums = product(m, n, 1, e, [](Index, Index) { return 1.0; });
    return tabulate(m, n, [&](Index i, Index j) { return e(i, j) ? e(i, j) / sums(i, 0) : 0; });
  };

  const Array q(dtype, m, d), k(dtype, n, d), v(dtype, n, d), out(dtype, m, d);
  const Array values(dtype, mask.numBlocks(), mask.blockHeight, mask.blockWidth);
  const Array results(dtype, mask.numBlocks(), mask.blockHeight, mask.blockWidth);
  kernels.spmm(mask, {values, v, out, false}, 2);
  expect("SpMM", m, d, std::cref(out), product(m, n, d, sparse(values), std::cref(v)));
  const Formula scores = product(m, d, n, std::cref(q), flip(std::cref(k)));
  kernels.sddmm(mask, {q, k.transposed(), results}, 2);
  expect("SDDMM", m, n, sparse(results),
         [&](Index i, Index j) { return mask.slot(i, j) < 0 ? 0 : scores(i, j); });
  kernels.softmax(mask, {values, {}, results}, 2);
  expect("softmax", m, n, sparse(results), softmax(sparse(values), 1));

  const Array softmaxStats(dtype == DType::Float64 ? dtype : DType::Float32, m, 2);
  const Array gradOut(dtype, m, d), gradQ(dtype, m, d), gradK(dtype, n, d), gradV(dtype, n, d);
  Attention problem;
  problem.q = q, problem.k = k, problem.v = v, problem.out = out,
  problem.softmaxStats = softmaxStats;
  problem.gradOut = gradOut, problem.gradQ = gradQ, problem.gradK = gradK, problem.gradV = gradV;
  problem.scale = 0.5;
  kernels.attentionForward(mask, problem, 2);
  kernels.attentionBackward(mask, problem, 2);
  const Formula weights = softmax(scores, 0.5), attended = product(m, n, d, weights, std::cref(v));
  const Formula gradWeights = product(m, d, n, std::cref(gradOut), flip(std::cref(v)));
  const Formula means = product(m, d, m, std::cref(gradOut), flip(attended));
  const Formula gradScores = [&](Index i, Index j) {
    return 0.5 * weights(i, j) * (gradWeights(i, j) - means(i, i));
  };
  expect("attention", m, d, std::cref(out), attended);
  expect("query gradient", m, d, std::cref(gradQ), product(m, n, d, gradScores, std::cref(k)));
  expect("key gradient", n, d, std::cref(gradK), product(n, m, d, flip(gradScores), std::cref(q)));
  expect("value gradient", n, d, std::cref(gradV),
         product(n, m, d, flip(weights), std::cref(gradOut)));
}

/// The inputs are integers up to 127, so that nothing is rounded but the last product.
void checkInt8(const InstructionSet &kernels) {
  const Index sides[] = {1, 3, 4, 8, 16, 32};
  const Index m = draw(1, 100), n = draw(1, 200), rows = draw(0, 1) ? draw(1, 2) : draw(3, 70);
  const bool isDense = !draw(0, 3);
  const Mask mask(m, n, isDense ? 16 : sides[draw(0, 5)], isDense ? 64 : sides[draw(0, 5)],
                  isDense);
  const Index height = mask.blockHeight, width = mask.blockWidth;
  std::vector<std::int8_t> weights(mask.numBlocks() * height * width + 1);
  const auto weight = [&](Index i, Index j) -> std::int8_t & {
    return mask.slot(i, j) < 0 ? weights.back() : weights[mask.slot(i, j) * width + j % width];
  };
  for (Index e = 0; e < m * n; ++e)
    weight(e / n, e % n) = std::int8_t(draw(-128, 127));
  weights.back() = 0;
  const Array scale(DType::Float32, 1, m), input(DType::Float32, rows, n);
  const Array out(DType::Float32, rows, m);
  for (Index e = 0; e < rows * n; ++e)
    static_cast<float *>(input.data)[e] = float(e % n ? draw(-127, 127) : -127);
  kernels.quantizedLinear({{&mask, {weights.data(), DType::Int8}, scale, {}}, input, out}, 2);
  const Formula sums = product(rows, n, m, std::cref(input), flip(weight));
  for (Index e = 0; e < rows * m; ++e)
    if (out(e / m, e % m) != float(sums(e / m, e % m) * scale(0, e % m))) {
      std::printf("wrong int8 layer: sizes %ld %ld %ld\n", m, n, rows);
      ++failures;
      return;
    }
}

/// The float layer of the onnxruntime library, with one block for each 16 outputs.
void checkPrepared(const Kernels &kernels) {
  const Index strips = draw(1, 6), n = draw(1, 300), rows = draw(1, 40), m = 16 * strips;
  std::vector<std::int32_t> offsets(strips + 1), columns(strips, 0), ids(strips, kFullTile);
  std::iota(offsets.begin(), offsets.end(), 0);
  const Layout layout = {{m, n, 16, n, 1, offsets.data(), columns.data(), ids.data()}};
  const Array weight(DType::Float32, strips, 16, n), bias(DType::Float32, 1, m);
  const Array input(DType::Float32, rows, n), out(DType::Float32, rows, m);
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> packed(kernels.prepared.bytes(layout) / sizeof(Line));
  kernels.prepared.prepare(layout, weight, packed.data());
  kernels.prepared.linear(
      {&layout, packed.data(), {}, bias, 1, kernels.activations.gelu, input, out}, 2);
  const Formula sums = product(rows, n, m, std::cref(input), flip(std::cref(weight)));
  for (Index e = 0; e < rows * m; ++e) {
    const double x = sums(e / m, e % m) + bias(0, e % m); // which a float holds exactly
    if (!(std::abs(out(e / m, e % m) - x * std::erfc(-x / std::sqrt(2)) / 2) < 2e-6)) {
      std::printf("wrong prepared layer: sizes %ld %ld %ld\n", m, n, rows);
      ++failures;
      return;
    }
  }
}

} // namespace

/// The arguments name the instruction sets that the processor must be found to have, in order.
int main(int count, char **arguments) {
  constexpr int rounds = 25;
  parallelRegion = GOMP_parallel;
  std::vector<std::string> found;
  const Kernels *checked = nullptr;
  for (const InstructionSet &kernels : availableInstructionSets()) {
    for (int round = 0; round < rounds; ++round) {
      if (kernels.general != checked) {
        checkOne(kernels, DType::Float64, 1e-12);
        checkOne(kernels, DType::Float32, 5e-6);
        checkOne(kernels, DType::Float16, 2e-3);
        checkPrepared(*kernels.general);
      }
      checkOne(kernels, DType::BFloat16, 1.6e-2);
      checkInt8(kernels);
    }
    checked = kernels.general;
    found.push_back(kernels.name);
    std::printf("%s: %d wrong results so far\n", kernels.name.c_str(), failures);
  }
  return failures != 0 || found != std::vector<std::string>(arguments + 1, arguments + count);
}
