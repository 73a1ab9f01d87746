"""Adds up the host memory of a node from the dry runs of its ranks. The first node, with rank 0, is the fullest."""

from collections import Counter
from typing import Any, NamedTuple

from autotune.spec.data import Phase
from autotune.spec.dry_run import DryRank, Stretch
from autotune.spec.estimate import SAVE_STEPS


class _Node(NamedTuple):
    """What the ranks of a node hold in one stretch, by category, if each is at its fullest at the same time."""

    first: Counter[str]
    other: Counter[str]
    others: int

    @property
    def made_of(self) -> Counter[str]:
        return self.first + Counter({category: size * self.others for category, size in self.other.items()})

    @property
    def total(self) -> int:
        return self.made_of.total()


def host_figures(ranks: list[DryRank], ranks_per_node: int) -> dict[str, Any]:
    """Gives an estimate's fields for the host. `ranks` begins with rank 0."""
    nodes = {stretch: _node_in(stretch, ranks, ranks_per_node) for stretch in ranks[0].host}
    peaks: dict[Phase, int] = {}
    for stretch, node in nodes.items():
        phase = _phase_of(stretch)
        peaks[phase] = max(peaks.get(phase, 0), node.total)
    fullest = max(nodes, key=lambda stretch: nodes[stretch].total)
    node = nodes[fullest]
    return {
        "host_peak_bytes": node.total,
        "host_peak_phase": _phase_of(fullest),
        "host_phase_peak_bytes": peaks,
        "host_made_of": dict(node.made_of),
        "host_first_rank_bytes": node.first.total(),
        "host_other_rank_bytes": node.other.total() if node.others else None,
        "host_save_peak_bytes": {step: nodes[step].total for step in SAVE_STEPS if step in nodes},
    }


def _node_in(stretch: Stretch, ranks: list[DryRank], ranks_per_node: int) -> _Node:
    """The ranks that were not dry-run count as the fullest that was, without what only rank 0 holds."""
    others = [Counter(rank.host[stretch].others) for rank in ranks if stretch in rank.host]
    return _Node(Counter(ranks[0].host[stretch].own), max(others, key=Counter.total), ranks_per_node - 1)


def _phase_of(stretch: Stretch) -> Phase:
    match stretch:
        case "weights" | "checkpoint":
            return "save"
        case phase:
            return phase
