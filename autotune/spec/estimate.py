"""What a dry run tells about a candidate."""

from dataclasses import dataclass
from typing import Literal

from autotune.spec.data import Candidate, Data, Phase
from autotune.spec.workload import Framework

# What device memory can be used for, and how answers name each category.
CATEGORY_NAMES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "logits": "logits",
    "communication_buffers": "communication buffers",
    "other": "workspaces and the rest",
}
GROW_WITH_THE_BATCH = ("activations", "logits")
# Only a host has these two categories besides.
PINNED_PADDING = "pinned_padding"
COPIES_FOR_SAVING = "copies_for_saving"

Saver = Framework  # whose functions a training loop saves with
# A save writes the model's weights, whole, and then DeepSpeed's checkpoint, from which training can resume.
SaveStep = Literal["weights", "checkpoint"]
SAVE_STEPS: tuple[SaveStep, ...] = ("weights", "checkpoint")


class Work(Data):
    """What one rank does over some stretch of training, as a dry run counted it."""

    operations: int = 0
    flops: int = 0
    matmul_bytes: int = 0
    bytes_moved: int = 0  # by all but matrix products
    host_bytes: int = 0  # moved within the host, as by an offloaded optimizer
    host_transfer_bytes: int = 0
    collectives: int = 0
    collective_bytes: int = 0  # sent
    across_nodes_bytes: int = 0  # of those, in groups that span nodes
    network_bytes: int = 0  # what those put on this rank's own share of the network

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: count + getattr(other, name) for name, count in self})

    def __mul__(self, times: float) -> "Work":
        return Work(**{name: round(count * times) for name, count in self})


class Timeline(Data):
    """The device's memory over one micro step and the update, as a dry run saw it."""

    phases: list[Phase]  # of each point
    held: dict[str, list[int]]  # by category, at each point


@dataclass(frozen=True)
class Caveat:
    """Why a dry run's figures may not be those of the candidate itself."""

    cause: str
    stand_in: str | None = None  # completes "these are the figures ..."

    @property
    def text(self) -> str:
        """The cause and its consequence, for the user."""
        return f"{self.cause}, so these are the figures {self.stand_in}" if self.stand_in else self.cause


class Estimate(Data):
    """A candidate's memory and work by a dry run, and the step time predicted from them. Nothing here is measured."""

    knobs: Candidate
    peak_bytes: int  # on CPU ranks without the save, whose copies count for the host alone
    peak_phase: Phase
    phase_peak_bytes: dict[Phase, int]
    made_of: dict[str, int]  # at the peak, by category
    host_peak_bytes: int  # of tensors, over the ranks of the first node, with the save
    work: Work  # per optimizer step
    predicted_seconds: dict[str, float]  # per optimizer step, by what takes them
    caveat: str | None = None  # a `Caveat`'s text
    caveat_cause: str | None = None
    # By the model of the allocator. Release 0.1.0 had none.
    reserved_bytes: int | None = None  # its peak with no limit, as a roomy GPU shows it
    least_memory_bytes: int | None = None  # the smallest limit under which it runs, with the context and NCCL
    retries_per_update: int = 0  # how often the allocator must free its cache and try again, under the job's limit
    # What explains `host_peak_bytes`, and the save. Release 0.1.0 had none of these either.
    host_peak_phase: Phase | None = None
    host_phase_peak_bytes: dict[Phase, int] = {}
    host_made_of: dict[str, int] = {}  # at the host's peak, by category
    host_first_rank_bytes: int | None = None  # rank 0's part of the host's peak
    host_other_rank_bytes: int | None = None  # the part of each other rank of its node
    host_save_peak_bytes: dict[SaveStep, int] = {}
    saver: Saver | None = None
    save_failure: str | None = None  # why the save could not be dry-run to its end

    @property
    def is_rough(self) -> bool:
        """Whether it lacks the allocator's figures: it is of a miniature, or was stored by release 0.1.0."""
        return self.reserved_bytes is None

    @property
    def step_seconds(self) -> float:
        """The predicted time of an optimizer step."""
        return sum(self.predicted_seconds.values())

    def without_save(self) -> "Estimate":
        """Gives the peaks and the least memory of training alone, which are what a trial of the search measures."""
        changes: dict[str, object] = {}
        if self.host_peak_phase == "save":
            phase = fullest_in_training(self.host_phase_peak_bytes)
            changes |= {"host_peak_phase": phase, "host_peak_bytes": self.host_phase_peak_bytes[phase]}
        if self.peak_phase == "save":
            phase = fullest_in_training(self.phase_peak_bytes)
            excess = self.phase_peak_bytes["save"] - self.phase_peak_bytes[phase]
            least = self.least_memory_bytes and self.least_memory_bytes - excess
            changes |= {"peak_phase": phase, "peak_bytes": self.peak_bytes - excess, "least_memory_bytes": least}
        return self.model_copy(update=changes) if changes else self

    def with_peak(self, peak_bytes: int) -> "Estimate":
        """Gives a guess at a similar config with another peak, for which the least memory is no longer known."""
        return self.model_copy(update={"peak_bytes": peak_bytes, "least_memory_bytes": None})


def fullest_in_training(peaks: dict[Phase, int]) -> Phase:
    """Gives the phase with the highest peak, other than the save."""
    return max((phase for phase in peaks if phase != "save"), key=peaks.__getitem__)


@dataclass(frozen=True)
class NoEstimate:
    """A dry run could not be made. That says nothing against the candidate, which a trial must judge."""

    reason: str
