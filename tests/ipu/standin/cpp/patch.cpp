#include "patch.hpp"

#include <algorithm>
#include <numeric>

using std::size_t;

namespace standin {
namespace {

Patch narrowed(Patch patch, size_t axis, size_t first, size_t count) {
  patch.start += first * patch.axes[axis].stride;
  patch.partner += first * patch.axes[axis].partnerStride;
  patch.axes[axis].size = count;
  if (count == 1)
    patch.axes.erase(patch.axes.begin() + axis);
  return patch;
}

// An axis that returns to its column after `period` steps becomes two, between a head and a tail.
void splitPeriods(const Patch &patch, size_t axis, size_t head, size_t period,
                  const UsePatch &use) {
  const Patch::Axis whole = patch.axes[axis];
  const size_t periods = (whole.size - head) / period, end = head + periods * period;
  if (head)
    use(narrowed(patch, axis, 0, head));
  if (periods) {
    Patch middle = narrowed(patch, axis, head, period);
    if (periods > 1)
      middle.axes.push_back({periods, whole.stride * period, whole.partnerStride * period});
    use(middle);
  }
  if (end < whole.size)
    use(narrowed(patch, axis, end, whole.size - end));
}

} // namespace

Patch Patch::of(Range range) {
  return narrowed({0, 0, {{range.end, 1, 1}}}, 0, range.begin, range.end - range.begin);
}

Patch Patch::swapped() const {
  Patch other{partner, start, axes};
  for (Axis &axis : other.axes)
    std::swap(axis.stride, axis.partnerStride);
  return other;
}

size_t Patch::takeRuns(bool both) {
  for (size_t run = 1;;) {
    const auto next = std::find_if(axes.begin(), axes.end(), [=](const Axis &axis) {
      return axis.stride == run && (!both || axis.partnerStride == run);
    });
    if (next == axes.end())
      return run;
    run *= next->size;
    axes.erase(next);
  }
}

size_t Patch::size() const {
  size_t places = 1;
  for (const Axis &axis : axes)
    places *= axis.size;
  return places;
}

void cut(const Patch &patch, size_t length, const std::function<size_t(size_t)> &endOf,
         const UsePatch &use) {
  const auto step = [&](size_t axis) { return patch.axes[axis].stride % length; };
  const auto again = [&](const Patch &part) { cut(part, length, endOf, use); };
  const size_t column = patch.start % length;
  size_t reach = 0, widest = 0;
  for (size_t axis = 0; axis < patch.axes.size(); ++axis) {
    reach += (patch.axes[axis].size - 1) * step(axis);
    widest = step(axis) > step(widest) ? axis : widest;
  }
  if (column + reach < endOf(column))
    return use(patch);

  for (size_t axis = 0; axis < patch.axes.size(); ++axis)
    if (const size_t period = length / std::gcd(step(axis), length);
        step(axis) && period < patch.axes[axis].size)
      return splitPeriods(patch, axis, step(axis) == 1 ? (length - column) % length : 0, period,
                          again);

  const size_t size = patch.axes[widest].size, others = reach - (size - 1) * step(widest);
  for (size_t first = 0, count; first < size; first += count) {
    const size_t at = (column + first * step(widest)) % length, room = endOf(at) - at;
    count = room > others ? std::min(size - first, (room - others - 1) / step(widest) + 1) : 1;
    again(narrowed(patch, widest, first, count));
  }
}

Patch moved(Patch patch, const std::function<size_t(size_t)> &move) {
  const size_t start = move(patch.start);
  for (Patch::Axis &axis : patch.axes)
    axis.stride = move(patch.start + axis.stride) - start;
  patch.start = start;
  return patch;
}

} // namespace standin
