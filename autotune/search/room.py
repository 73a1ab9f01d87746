"""Looks for a config with room next to a faster one that is tight.

A plan's leader has room, and no single change may lead from it to a faster one that has room too: a larger micro batch
may need some offload beside it.
"""

from autotune.predict import fit
from autotune.search.changes import config_changes
from autotune.search.explorer import Explorer
from autotune.search.shortlist import Ranking
from autotune.spec.estimate import Estimate

_STEPS = 3  # savings that are added to one another
_TRIED_IN_A_STEP = 4


def make_room_in_the_fastest(explorer: Explorer, findings: list[Estimate]) -> None:
    """Dry-runs the fastest finding with more and more of what saves memory, while it is tight and still the fastest."""
    space = explorer.space
    ranking = Ranking(space)
    fitting = ranking.fitting(findings)
    tight = min(fitting, key=lambda estimate: estimate.step_seconds, default=None)
    for _ in range(_STEPS):
        if not tight or not ranking.is_tight(tight):
            return
        changes = [change for change in config_changes(tight, space.setup) if not change.job]
        nearest = [space.nearest(tight.knobs | change.knobs) for change in changes]
        wanted = [knobs for knobs in nearest if knobs != tight.knobs][:_TRIED_IN_A_STEP]
        explorer.look_at(wanted)
        leaner = ranking.fitting(list(filter(None, map(explorer.look, wanted))))
        fitting += leaner
        roomy_seconds = [each.step_seconds for each in fitting if not ranking.is_tight(each)]
        ahead = [each for each in leaner if all(each.step_seconds < seconds for seconds in roomy_seconds)]
        tight = min(ahead, key=lambda estimate: fit.share_of_limit(estimate, space.setup), default=None)
