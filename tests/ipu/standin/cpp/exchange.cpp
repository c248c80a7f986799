#include "exchange.hpp"

#include <algorithm>
#include <bitset>
#include <unordered_map>

#include "memory.hpp"

using poplar::Tensor;
using std::size_t;

namespace standin {
namespace {

// Places in `target`, whose partners are in `source`.
using Pairing = std::function<void(const Variable &source, const Variable &target, Patch)>;

void pair(const Tensor &from, const Tensor &to, const Pairing &use) {
  locate(from, Patch::of({0, from.numElements()}), [&](Variable &source, const Patch &read) {
    locate(to, read.swapped(),
           [&](Variable &target, const Patch &written) { use(source, target, written); });
  });
}

// The places of a variable at which a piece has been sent.
class Starts {
public:
  bool isNew(size_t place) {
    std::bitset<kPage> &page = pages_[place / kPage];
    const bool was = page[place % kPage];
    page[place % kPage] = true;
    return !was;
  }

private:
  static constexpr size_t kPage = 4096;
  std::unordered_map<size_t, std::bitset<kPage>> pages_;
};

// Joins the axes along which one element fills neighbouring places.
void joinFills(Patch &patch) {
  Patch fills{0, 0, {}};
  const auto isFill = [](const Patch::Axis &axis) { return !axis.partnerStride; };
  std::copy_if(patch.axes.begin(), patch.axes.end(), std::back_inserter(fills.axes), isFill);
  patch.axes.erase(std::remove_if(patch.axes.begin(), patch.axes.end(), isFill), patch.axes.end());
  if (const size_t run = fills.takeRuns(false); run > 1)
    patch.axes.push_back({run, 1, 0});
  patch.axes.insert(patch.axes.end(), fills.axes.begin(), fills.axes.end());
}

void count(Traffic &traffic, const Tensor &from, const Tensor &to, bool keepsRepeats) {
  std::map<const Variable *, Starts> starts;
  pair(from, to, [&](const Variable &source, const Variable &target, Patch patch) {
    joinFills(patch);
    for (Patch::Axis &axis : patch.axes)
      if (!axis.partnerStride && (axis.stride == 1 || !keepsRepeats)) {
        const size_t onATile = std::max<size_t>(target.mapping.piece / axis.stride, 1);
        axis = {(axis.size + onATile - 1) / onATile, axis.stride * onATile, 0};
      }
    const size_t run = patch.takeRuns(true);
    Starts &sent = starts[&source];
    patch.forEach([&](size_t write, size_t read) {
      for (size_t done = 0; done < run;) {
        traffic.sent[source.mapping.tileOf(read + done)] += sent.isNew(read + done);
        ++traffic.received[target.mapping.tileOf(write + done)];
        done += std::min(source.mapping.restOfTile(read + done),
                         target.mapping.restOfTile(write + done));
      }
    });
  });
}

} // namespace

void Traffic::addCopy(const Tensor &from, const Tensor &to) { count(*this, from, to, true); }

void Traffic::addOperand(const Tensor &operand, const Tensor &out) {
  count(*this, operand, out, false);
}

size_t runsOf(const Tensor &from, const Tensor &to) {
  size_t runs = 0;
  pair(from, to, [&](const Variable &, const Variable &, Patch patch) {
    patch.takeRuns(true);
    runs += patch.size();
  });
  return runs;
}

} // namespace standin
