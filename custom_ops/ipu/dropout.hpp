// Dropout by a hash of the seed and of each weight's query and key. So a gradient repeats the mask
// with nothing stored, however the two divide their work.
#pragma once

#include "builder.hpp"

namespace popsparse_py::detail {

class Dropout {
public:
  /// `inputs` must have a seed.
  Dropout(const Builder &builder, const Attention &inputs);

  /// Float [groups, queries, keys], from codes [groups, queries, 1] and [groups, 1, keys]: 0 for a
  /// dropped weight, and otherwise what makes up for those.
  poplar::Tensor factors(const Builder &build, const poplar::Tensor &ofQueries,
                         const poplar::Tensor &ofKeys) const;

  poplar::Tensor queryCodes; ///< Unsigned [batch, heads, rows]
  poplar::Tensor keyCodes;   ///< Unsigned [batch, columns]

private:
  poplar::Tensor threshold_, factor_;
};

} // namespace popsparse_py::detail
