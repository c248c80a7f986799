// Sets of elements that can be followed through views whole, however many elements they have.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace standin {

struct Range {
  std::size_t begin, end;
};

/// The places `start + i * stride + ...`, with an `i` below `size` for each axis. Each place has a
/// partner, such as where it is copied to, which is carried along and never looked at.
struct Patch {
  struct Axis {
    std::size_t size, stride, partnerStride;
  };
  std::size_t start, partner;
  std::vector<Axis> axes;

  /// Each place is its own partner.
  static Patch of(Range range);
  /// The patch of the partners.
  Patch swapped() const;
  /// Drops the axes along which places, and with `both` partners, are neighbours. Returns the
  /// length of the runs that then start at each place.
  std::size_t takeRuns(bool both);
  std::size_t size() const;

  template <class Use> void forEach(Use use) const { walk(0, start, partner, use); }

private:
  template <class Use>
  void walk(std::size_t axis, std::size_t place, std::size_t other, Use &use) const {
    if (axis == axes.size())
      return use(place, other);
    for (std::size_t n = 0; n < axes[axis].size; ++n)
      walk(axis + 1, place + n * axes[axis].stride, other + n * axes[axis].partnerStride, use);
  }
};

using UsePatch = std::function<void(const Patch &)>;

/// Rows of `length` places are divided into segments, and `endOf` gives the end of a column's. This
/// cuts a patch so that each part keeps to one segment, and no axis wraps around to the next row.
void cut(const Patch &patch, std::size_t length,
         const std::function<std::size_t(std::size_t)> &endOf, const UsePatch &use);

/// `patch` after `move`, which must be linear on it.
Patch moved(Patch patch, const std::function<std::size_t(std::size_t)> &move);

} // namespace standin
