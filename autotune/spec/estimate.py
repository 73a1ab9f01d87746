"""What a dry run tells about a candidate."""

from autotune.spec.data import Candidate, Data, Phase

HOLDER_NAMES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "logits": "logits",
    "communication_buffers": "communication buffers",
    "other": "workspaces and the rest",
}


class Work(Data):
    """Of one rank."""

    operations: int = 0
    flops: int = 0
    matmul_bytes: int = 0
    bytes_moved: int = 0  # by all but matrix products
    host_bytes: int = 0  # moved within the host, as by an offloaded optimizer
    host_transfer_bytes: int = 0
    collectives: int = 0
    collective_bytes: int = 0  # sent

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: count + getattr(other, name) for name, count in self})

    def __mul__(self, times: int) -> "Work":
        return Work(**{name: count * times for name, count in self})


class Timeline(Data):
    """Device memory over one micro step and the update, as a dry run saw it."""

    phases: list[Phase]  # of each point
    held: dict[str, list[int]]  # by holder, at each point


class Estimate(Data):
    """Nothing here is measured."""

    knobs: Candidate
    peak_bytes: int
    peak_phase: Phase
    phase_peak_bytes: dict[Phase, int]
    made_of: dict[str, int]  # at the peak
    host_peak_bytes: int  # of tensors, over the ranks of one node
    work: Work  # per optimizer step
    predicted_seconds: dict[str, float]  # per optimizer step, by what takes them
    caveat: str | None = None  # why this is only the nearest config that can be dry-run

    @property
    def step_seconds(self) -> float:
        return sum(self.predicted_seconds.values())
