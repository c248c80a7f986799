// A plain Poplar program on the public header, with no PopART and no Python.
//
// For each block mask on its input, it prints a line of JSON: the error, or createMaskTensor's
// result, and some sums that a softmax, attention and its gradient give.
#include <iostream>
#include <set>

#include <popsparse_py.hpp>
#include <poputil/TileMapping.hpp>

using poplar::Tensor;
using std::size_t;
namespace ps = popsparse_py;

template <class Items, class Show> void print(const Items &items, Show show) {
  std::cout << "[";
  for (size_t n = 0; n < items.size(); ++n) {
    std::cout << (n ? "," : "");
    show(items[n]);
  }
  std::cout << "]";
}

void printNumber(double number) { std::cout << number; }

void printTensor(const Tensor &tensor) {
  print(tensor.cells(), [](const standin::Cell *cell) { printNumber(cell->value); });
}

Tensor ones(poplar::Graph &graph, const std::vector<size_t> &shape) {
  const Tensor tensor = graph.addConstant(poplar::FLOAT, shape, 1.0f);
  poputil::mapTensorLinearly(graph, tensor);
  return tensor;
}

void report(const ps::BlockMask &mask) {
  poplar::Graph graph;
  const ps::MaskTensor made = ps::createMaskTensor(graph, mask, -3, 5, poplar::HALF);
  std::set<const standin::Cell *> constants;
  for (const Tensor &block : made.maskBlocks)
    constants.insert(block.cells()[0]);

  const ps::Layout layout = ps::Layout::fromBlockMask(mask);
  const size_t groups = mask.groups, rows = layout.view().rows, cols = layout.view().cols;
  poplar::program::Sequence prog;
  const Tensor keys = ones(graph, {1, groups, cols, 1});
  const Tensor scores = ps::sampledMatMul(graph, layout, ones(graph, {1, groups, rows, 1}),
                                          keys.dimShuffle({0, 1, 3, 2}), prog);
  const Tensor weights = ps::softmax(graph, layout, scores, prog);
  const Tensor kept = ps::sparseMatMul(graph, layout, scores, keys, {}, prog);
  const Tensor sums = ps::sparseMatMul(graph, layout, weights, keys, {}, prog);
  const ps::Attention inputs{ones(graph, {1, groups, rows, 1}), keys, keys};
  const ps::Attended attended = ps::attention(graph, layout, inputs, prog);
  const ps::AttentionGradients grads =
      ps::attentionGrad(graph, layout, inputs, attended.lse, inputs.q, {}, prog);
  graph.requireMapped();
  prog.run();

  std::cout << "[" << constants.size() << ",";
  print(made.diagBlocks, printNumber);
  std::cout << ",";
  print(made.maskBlocks, printTensor);
  std::cout << ",";
  print(made.emptyRows, printNumber);
  std::cout << ",";
  print(std::vector<Tensor>{kept, sums, attended.out, grads.v}, printTensor);
  std::cout << "]\n";
}

int main() {
  ps::BlockMask mask{};
  int triangle;
  std::string bits;
  while (std::cin >> mask.blockHeight >> mask.blockWidth >> mask.blockRows >> mask.blockCols >>
         mask.groups >> triangle >> bits) {
    mask.subBlockMask = ps::SubBlockMask(triangle);
    mask.sparsity.clear();
    for (const char bit : bits)
      mask.sparsity.push_back(bit == '1');
    try {
      report(mask);
    } catch (const std::invalid_argument &error) {
      std::cout << '"' << error.what() << "\"\n";
    }
  }
}
