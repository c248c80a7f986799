// Checks the stand-in's patches against its lists of elements, on random chains of views. It prints
// the pieces that tiles receive in all the copies: by the model, and counted one element at a time.
#include <iostream>
#include <numeric>
#include <random>

#include <exchange.hpp>
#include <poplibs.hpp>

using poplar::Tensor;
using std::size_t;

namespace {

std::mt19937 generator(0);
size_t below(size_t end) { return generator() % end; }

Tensor variable(poplar::Graph &graph, const standin::Shape &shape) {
  const Tensor tensor = graph.addVariable(poplar::FLOAT, shape);
  poputil::mapTensorLinearly(graph, tensor);
  return tensor;
}

Tensor viewOf(const Tensor &x) {
  const unsigned axis = below(3);
  const size_t size = x.dim(axis), at = below(size);
  switch (below(5)) {
  case 0:
    return x.dimShuffle(axis == 0 ? std::vector{1u, 0u, 2u} : std::vector{axis, 3 - axis, 0u});
  case 1:
    return x.reshape({x.dim(2), x.dim(0), x.dim(1)});
  case 2:
    return x.slice(at / 2, size - at / 3, axis);
  case 3:
    return x.broadcast(2, axis);
  default:
    return poplar::concat(x.slice(at, size, axis), x.slice(0, at, axis), axis);
  }
}

} // namespace

int main() {
  size_t modelled = 0, counted = 0;
  for (int trial = 0; trial < 500; ++trial) {
    poplar::Graph graph;
    const Tensor source = variable(graph, {1 + below(9), 1 + below(12), 1 + below(16)});
    Tensor view = source;
    for (size_t n = below(5); n--;)
      view = viewOf(view);
    const auto placeOf = [&](size_t n) { return size_t(view.cells()[n] - source.cells()[0]); };

    const size_t size = view.numElements();
    std::vector<int> visits(size);
    view.trace(standin::Patch::of({0, size}), [&](auto &, const standin::Patch &patch) {
      patch.forEach([&](size_t place, size_t n) { visits.at(n) += place == placeOf(n) ? 1 : 2; });
    });
    standin::require(visits == std::vector(size, 1), "a patch disagrees with the elements");
    if (view.containsAliases())
      continue;

    const Tensor target = variable(graph, view.shape());
    const standin::Mapping &from = source.whole()->mapping, &to = target.whole()->mapping;
    size_t pieces = 1;
    for (size_t n = 1; n < size; ++n)
      pieces += placeOf(n) != placeOf(n - 1) + 1 || to.tileOf(n) != to.tileOf(n - 1) ||
                from.tileOf(placeOf(n)) != from.tileOf(placeOf(n - 1));
    const standin::Load nothing(graph.getTarget().getNumTiles());
    standin::Traffic traffic{nothing, nothing};
    traffic.addCopy(view, target);
    const size_t found = std::accumulate(traffic.received.begin(), traffic.received.end(), 0ul);
    standin::require(found >= pieces, "the model misses a piece");
    modelled += found, counted += pieces;
  }
  std::cout << modelled << " " << counted << "\n";
}
