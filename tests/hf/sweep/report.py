"""The tally, and whether it is good enough."""

import collections

from .catalogue import entries
from .verdicts import VERDICTS

FEWEST_BUILT = 234
MOST_DECLINED = 10


def print_report(results):
    for verdict in VERDICTS:
        names_by_message = collections.defaultdict(list)
        for name, result in results.items():
            if result.verdict == verdict != "right":
                names_by_message[result.message].append(name)
        if names_by_message:
            print(f"\n{verdict}:")
        for message, names in names_by_message.items():
            print(f"  {', '.join(names)}\n      {message}")
    architectures = _architectures_by_verdict(results)
    models = collections.Counter(result.verdict for result in results.values())
    print(f"\n{'':8} architectures  model types")
    for verdict in VERDICTS:
        print(f"{verdict:8} {architectures[verdict]:13} {models[verdict]:12}")


def shortfalls(results, is_whole):
    counts = _architectures_by_verdict(results)
    built = sum(counts.values()) - counts["unbuilt"]
    declined = counts["refused"] + counts["unused"] + counts["warned"]
    if is_whole and built < FEWEST_BUILT:
        yield f"{built} architectures were built, fewer than {FEWEST_BUILT}"
    if declined > MOST_DECLINED:
        yield f"{declined} architectures are refused, unused or warned, more than {MOST_DECLINED}"
    for verdict in ("silent", "crashed", "wrong"):
        if counts[verdict]:
            yield f"{counts[verdict]} {verdict}"


def _architectures_by_verdict(results):
    verdicts = collections.defaultdict(list)
    for name, result in results.items():
        verdicts[entries()[name].architecture].append(result.verdict)
    return collections.Counter(max(own, key=VERDICTS.index) for own in verdicts.values())
