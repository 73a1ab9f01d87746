"""ZeRO++'s second copy of the weights, which keeps most of stage 3's gathers within a node."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import Knob, Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.limits import MAX_GPUS, check_limit
from autotune.spec.setup import Setup
from autotune.spec.units import divisors, parse_count

if TYPE_CHECKING:
    from autotune.knobs.space import Space


class HpzPartitionSize(Knob):
    """Sets how many neighbouring ranks share a second copy of the weights.

    An update's first forward pass gathers from all ranks and fills that copy. Every later gather reads it.
    """

    name = "hpz_partition_size"
    meaning = "Ranks that share a second copy of the weights (ZeRO++'s hpZ), so that gathers stay within a node."
    default = 1
    key = f"{ZERO}.zero_hpz_partition_size"
    stages = (3,)
    off_value = 1
    lean_value = 1
    shows_in_counted_work = True
    unexplained_speed = 0.1  # what it gains depends on the network, whose speed is only assumed

    def parse(self, value: object) -> Value:
        if value is False:
            return 1
        if value is True:
            raise BadInput("'true' does not say how many ranks. Write the number of GPUs in a node, such as 8.")
        size = parse_count(value)
        check_limit(size, MAX_GPUS, "ranks")
        return size

    def resolve(self, value: Value, setup: Setup) -> Value:
        return value if isinstance(value, str) else max(1, value)  # DeepSpeed takes 0 for off, too

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        return [1, setup.ranks_per_node] if setup.spans_nodes else [1]

    def value_when_unrecorded(self, setup: Setup) -> Value | None:
        return self.base_value(setup) if self._can_matter(setup) else None

    def effect(self, value: Value, setup: Setup) -> Value:
        return min(int(value), setup.dims.ranks)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        ranks = setup.dims.ranks
        if ranks % int(self.effect(value, setup)) == 0:
            return None
        return f"it does not divide the number of ranks, which is {ranks}. Use {' or '.join(map(str, divisors(ranks)))}"

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        if not self.is_on(candidate):
            return None
        reason = self.why_not(candidate[self.name], setup)
        if reason:
            return f"{self.name}={candidate[self.name]}: {reason}"
        dims = setup.dims_of(candidate)
        if dims.tensor > 1:
            return (
                f"{self.name} shares one copy among neighbouring ranks, and tensor_parallel gives them different "
                "weights. Set one of the two to 1"
            )
        if dims.expert > 1:
            return f"DeepSpeed refuses {self.name} together with expert_parallel. Set one of the two to 1"
        return None

    def make_room_for_pin(self, space: "Space") -> None:
        if self.is_on(space.pins):
            space.keep_only(ZERO_STAGE, lambda stage: stage in self.stages)

    def leave_out_what_cannot_run(self, space: "Space") -> None:
        """On one node it leaves itself out, unless the job has it on. Candidates would only grow longer by it."""
        is_always_off = space.values.get(self.name) == [1] and not self.is_on(space.baseline)
        if is_always_off and not self._can_matter(space.setup):
            del space.values[self.name]
            space.baseline.pop(self.name, None)

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        values = space.values[self.name]
        return [size for size in values if not self.why_not_with({**earlier, self.name: size}, space.setup)] or values

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        is_on_the_device = candidate.get("offload_param", "none") == "none"
        return {"parameters": 1} if self.is_on(candidate) and is_on_the_device else {}

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        if candidate.get(self.name) != self.base_value(setup):  # so that a config gains no key that does nothing
            super().write(config, candidate, setup)

    def _can_matter(self, setup: Setup) -> bool:
        return setup.spans_nodes or self.base_value(setup) != 1


HPZ_PARTITION_SIZE = HpzPartitionSize()
KNOBS = (HPZ_PARTITION_SIZE,)
