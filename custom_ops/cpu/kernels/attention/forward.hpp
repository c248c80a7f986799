// Fused attention with an online softmax: no score outlives its chunk of keys. This file shares the
// work among threads.
#pragma once

#include "panel_forward.hpp"
#include "query_forward.hpp"
#include "walk.hpp"

namespace popsparse_py::cpu {
namespace {

/// A task has heads that share their keys and their group of the layout: all, if threads allow.
template <class T>
void attendFewQueries(const Layout &layout, const Attention &problem, int threads) {
  const Index heads = problem.q.size[1];
  const Index sharing = layout.groups > layout.samples ? 1 : heads / problem.k.size[1];
  const Index teams = problem.q.size[0] * heads / sharing;
  const Index step = ceilDiv(sharing, ceilDiv(threads, teams)), parts = ceilDiv(sharing, step);
  parallelFor(teams * parts, threads, [&](Index task) {
    const Range own = piece(task % parts, step, sharing);
    const Index first = task / parts * sharing + own.begin;
    const Head head(problem, first / heads, first % heads);
    walkPanels(layout, head, 0, 1, QueryForward<T>(head, own.size(), layout.rows));
  });
}

template <class T>
void attentionForward(const Layout &layout, const Attention &problem, int threads) {
  threads = attentionThreads(layout, problem, threads);
  const Schedule schedule = scheduleOf(layout);
  if (schedule == Schedule::FewQueries)
    return attendFewQueries<T>(layout, problem, threads);
  const Index heads = problem.q.size[1], allHeads = problem.q.size[0] * heads;
  // Neighbouring panels share most of their keys, so a part has several if there are enough.
  const Index panelCount = ceilDiv(layout.rows, kPanelQueries);
  const Index mostParts = clamped(panelCount / 8, lesser(4 * threads, panelCount), panelCount);
  const Index parts = threads == 1 ? 1 : lesser(ceilDiv(32 * threads, allHeads), mostParts);
  parallelFor(allHeads * parts, threads, [&](Index task) {
    const Head head(problem, task / parts / heads, task / parts % heads);
    if (schedule == Schedule::Panels)
      walkPanels(layout, head, task % parts, parts, PanelForward<T>(head));
    else
      walkQueries(layout, head, task % parts, parts, QueryForward<T>(head, 1, 1));
  });
}

} // namespace
} // namespace popsparse_py::cpu
