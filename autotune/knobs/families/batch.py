"""How an update's samples are divided into micro steps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.knob import Knob, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY
from autotune.spec.parallel import ParallelDims
from autotune.spec.setup import Setup
from autotune.spec.units import divisors, parse_batch

if TYPE_CHECKING:
    from autotune.knobs.space import Space


class MicroBatch(Knob):
    """Sets the micro batch, and the accumulation that keeps the global batch as it is."""

    name = "micro_batch"
    meaning = "Sequences per device in one forward pass. Accumulation follows, so the global batch stays."
    default = 1
    key = MICRO_BATCH_KEY
    lean_value = 1
    usual_saving = 0.7
    shows_in_counted_work = True
    is_main = True

    def of(self, candidate: Knobs) -> int:
        """Gives the candidate's micro batch."""
        return int(candidate[self.name])

    def parse(self, value: object) -> Value:
        return parse_batch(value)

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return divisors(setup.widest_dims.replica_batch(setup.global_batch))

    def why_not(self, value: Value, setup: Setup) -> str | None:
        return why_not_micro_batch(int(value), setup.global_batch, setup.widest_dims)

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        reason = why_not_micro_batch(self.of(candidate), setup.global_batch, setup.dims_of(candidate))
        return reason and f"{self.name}={self.of(candidate)}: {reason}"

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        values = space.values[self.name]
        replica_batch = space.setup.dims_of(earlier).replica_batch(space.setup.global_batch)
        return [value for value in values if replica_batch % int(value) == 0] or values

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if self.of(candidate) > 1:
            return dict.fromkeys(("activations", "logits"), 1)
        return {}

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        super().write(config, candidate, setup)
        dims = setup.dims_of(candidate)
        config[GLOBAL_BATCH_KEY] = setup.global_batch
        config[ACCUMULATION_KEY] = dims.accumulation(setup.global_batch, self.of(candidate))
        if dims.replica > 1:  # DeepSpeed would count every rank as a replica, and refuse the true figure
            del config[GLOBAL_BATCH_KEY]

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        replica = setup.dims_of(candidate).replica
        if replica == 1:
            return []
        return [f"data: every {replica} ranks need the same batches. result.wrap_loader(loader) gives them"]

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config:
        return {
            "per_device_train_batch_size": self.of(candidate),
            "gradient_accumulation_steps": config[ACCUMULATION_KEY],
        }


def why_not_micro_batch(micro_batch: int, global_batch: int, dims: ParallelDims) -> str | None:
    """Says why no accumulation makes the global batch from this micro batch, or gives None."""
    if global_batch % dims.global_batch(micro_batch, accumulation=1) == 0:
        return None
    nearest = min(divisors(dims.replica_batch(global_batch)), key=lambda size: abs(size - micro_batch))
    return f"{dims.data} x {micro_batch} does not divide the global batch of {global_batch}. The nearest is {nearest}"


MICRO_BATCH = MicroBatch()
KNOBS = (MICRO_BATCH,)
