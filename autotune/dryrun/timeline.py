"""What holds the device's memory over the last micro step of a dry run, and what follows it up to the save."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from autotune.dryrun.ledger import Entry, Ledger
from autotune.spec.data import Phase
from autotune.spec.estimate import Timeline

_POINTS_PER_PHASE = 24  # enough to draw a phase's shape, and few enough to store with an answer


def make_timeline(ledger: Ledger, entered: list[tuple[int, Phase]], end_time: int) -> Timeline:
    """Makes a timeline in which each point is the fullest moment of its stretch of time.

    `entered` has the ledger's time at the start of each phase.
    """
    entered = [(time, phase) for time, phase in entered if time < end_time]
    last_forward = max(position for position, (_, phase) in enumerate(entered) if phase == "forward")
    shown = entered[last_forward:]
    dying: defaultdict[int | None, list[Entry]] = defaultdict(list)
    for entry in ledger.on_device:
        dying[entry.died].append(entry)

    start_time = shown[0][0]
    held = Counter(ledger.held_at(start_time - 1))
    phases = []
    points = []
    for phase, times in _stretches(shown, end_time):
        fullest = held.copy()
        for time in times:
            for entry in dying[time]:
                held[entry.category] -= entry.size
            born = ledger.on_device[time]
            held[born.category] += born.size
            if time == times.start or held.total() > fullest.total():
                fullest = held.copy()
        phases.append(phase)
        points.append(fullest)
    return Timeline(phases=phases, held={category: [point[category] for point in points] for category in held})


def _stretches(entered: list[tuple[int, Phase]], end_time: int) -> Iterator[tuple[Phase, range]]:
    """Cuts each phase into equal stretches of time, which are empty where it has few allocations."""
    ends = [time for time, _ in entered[1:]] + [end_time]
    for (start, phase), end in zip(entered, ends, strict=True):
        edges = [start + (end - start) * point // _POINTS_PER_PHASE for point in range(_POINTS_PER_PHASE + 1)]
        for first, after in itertools.pairwise(edges):
            yield phase, range(first, after)
