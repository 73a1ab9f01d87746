"""What one dry rank is asked, and what it answers."""

from autotune.spec.data import Data, Phase
from autotune.spec.estimate import Timeline, Work
from autotune.spec.trial import Trial


class DryRequest(Data):
    trial: Trial
    rank: int
    capability: float
    shortcuts: bool = True  # off only to prove that they change nothing
    wants_timeline: bool = False


class DryRank(Data):
    phase_peak_bytes: dict[Phase, int]
    made_of: dict[str, int]
    host_bytes: int
    micro_step: Work
    boundary_step: Work  # the last micro step before an update
    update: Work
    other_ranks: list[int]  # that may be fuller than this one
    timeline: Timeline | None = None

    @property
    def peak_bytes(self) -> int:
        return max(self.phase_peak_bytes.values())
