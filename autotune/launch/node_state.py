"""What a node tells its slot about the task that it runs."""

from dataclasses import dataclass

from autotune.spec.record import Failure, RankReport


@dataclass(frozen=True)
class RankState:
    """What a node sees of one rank at one moment."""

    rank: int
    report: RankReport | None
    exit_code: int | None  # None while it runs, and if we stopped it
    phase: str | None
    new_log: bytes

    @property
    def failure(self) -> Failure | None:
        """The error that the rank has reported."""
        return self.report.failure if self.report else None

    @property
    def has_failed(self) -> bool:
        """Whether it has reported an error, or has ended without any report."""
        if self.report:
            return self.failure is not None
        return self.exit_code is not None


@dataclass(frozen=True)
class NodeState:
    """What a node sees of its ranks and of its machine at one moment."""

    ranks: list[RankState]
    quiet_seconds: float  # since any rank last began a phase
    host_peak_bytes: int  # the most that the ranks held together
    host_ran_out: bool
    lost_its_workers: bool
    kernel_has_killed: bool = False  # some process for lack of memory, since the ranks started


def ranks_of(nodes: list[NodeState]) -> list[RankState]:
    """Gives the ranks of all nodes, in their order."""
    return [rank for node in nodes for rank in node.ranks]
