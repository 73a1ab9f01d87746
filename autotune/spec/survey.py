"""What a survey of the user's script is asked, and what it answers."""

from autotune.spec.data import Config, Data
from autotune.spec.facts import DeviceKind
from autotune.spec.parallel import ParallelDims
from autotune.spec.record import OUT_OF_MEMORY, Status
from autotune.spec.workload import Launch, Survey


class SurveyRequest(Data):
    """Asks for the script to be started as it stands, and watched for a few steps."""

    launch: Launch
    device: DeviceKind
    gpus: int
    fallback_config: Config  # for a Trainer or Accelerate script that has no DeepSpeed config
    is_lean: bool = False  # it takes as little memory as it can, because the script's own config ran out
    memory_bytes: int | None = None  # None leaves it the whole device

    @property
    def dims(self) -> ParallelDims:
        """How the ranks share the work."""
        return ParallelDims(self.gpus)


class SurveyReply(Data):
    """Says how the script ended, and what was seen of it until then."""

    status: Status
    survey: Survey | None = None  # None if the script did not get as far as `deepspeed.initialize`
    reason: str | None = None
    failed_rank: int | None = None

    @property
    def out_of_memory(self) -> bool:
        """Whether the device's memory or the host's ran out."""
        return self.status in OUT_OF_MEMORY
