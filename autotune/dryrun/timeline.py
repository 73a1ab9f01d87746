"""What holds the device's memory over the last micro step of a dry run, and what follows it."""

import itertools
from collections import Counter, defaultdict

from autotune.dryrun.ledger import Entry, Ledger
from autotune.spec.data import Phase
from autotune.spec.estimate import Timeline

_POINTS_A_PHASE = 24


def make_timeline(ledger: Ledger, entered: list[tuple[int, Phase]]) -> Timeline:
    """`entered` has the ledger's time at the start of each phase. Each point is the fullest moment of its stretch."""
    last = max(position for position, (_, phase) in enumerate(entered) if phase == "forward")
    bounds = [*entered[last:], (len(ledger.on_device), entered[-1][1])]
    begin, dying = bounds[0][0], defaultdict[int | None, list[Entry]](list)
    for entry in ledger.on_device:
        dying[entry.died].append(entry)
    held, points = Counter(ledger.held_at(begin - 1)), list[tuple[Phase, Counter[str]]]()
    for (start, phase), (end, _) in itertools.pairwise(bounds):
        edges = [start + (end - start) * point // _POINTS_A_PHASE for point in range(_POINTS_A_PHASE + 1)]
        for first, after in itertools.pairwise(edges):
            fullest = held.copy()
            for time in range(first, after):
                for entry in dying[time]:
                    held[entry.holder] -= entry.size
                held[ledger.on_device[time].holder] += ledger.on_device[time].size
                if time == first or held.total() > fullest.total():
                    fullest = held.copy()
            points.append((phase, fullest))
    return Timeline(
        phases=[phase for phase, _ in points], held={holder: [sizes[holder] for _, sizes in points] for holder in held}
    )
