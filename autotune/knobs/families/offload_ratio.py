"""Partial offload: stage 3 keeps its first sub-groups on the device, where torch's Adam updates them."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER, RATIO_KEY, RATIO_KNOB, as_percent, base_percent
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import SUB_GROUP_SIZE, ZERO_STAGE
from autotune.knobs.knob import Knob, Knobs
from autotune.spec.data import Candidate, Config, Value, get_key, set_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.setup import Setup
from autotune.spec.units import parse_count

if TYPE_CHECKING:
    from autotune.knobs.space import Space

_ALL = 100
_FRACTION = re.compile(r"0?\.\d+|1(\.0*)?")
_CPU_ADAM = "adamw_cpu"
# With any of these on, DeepSpeed refuses a ratio, or the two halves would not be updated alike.
_CLASHING_KEYS = (
    "fp16.fp16_master_weights_and_grads",
    "bf16.bf16_master_weights_and_grads",
    f"{ZERO}.offload_optimizer.super_offload",
)
_CLASHING_SECTIONS = (f"{ZERO}.zenflow", f"{ZERO}.reflow")  # even an empty one switches its feature on


class OffloadRatio(Knob):
    """Sets the share of the optimizer's sub-groups that is offloaded. The base config's own value is always kept."""

    name = RATIO_KNOB
    meaning = "Percent of the optimizer's sub-groups that are offloaded. The rest are updated on the device."
    default = _ALL
    key = RATIO_KEY
    stages = (3,)
    off_value = _ALL
    lean_value = _ALL
    shows_in_counted_work = True
    unexplained_speed = 0.04  # the speed of Adam on the host is only assumed

    def parse(self, value: object) -> Value:
        """Reads a percentage, or a number up to 1 as DeepSpeed does, as a ratio."""
        text = str(value).strip()
        if _FRACTION.fullmatch(text):
            return as_percent(float(text))
        percent = parse_count(text.removesuffix("%"))
        if percent > _ALL:
            raise BadInput(f"'{value}' is not a percentage, which goes from 0 to 100. The nearest is 100.")
        return percent

    def parse_in_config(self, value: object) -> object:
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise BadInput(f"'{value}' is not a ratio, which goes from 0 to 1. Write it like 0.5.")
        return value

    def base_value(self, setup: Setup) -> Value:
        return base_percent(setup)

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        if setup.on_cpu or _why_not_partial(setup):  # on CPU ranks, host and device are one
            return [_ALL]
        return [_ALL, 75, 50, 25]

    def applies(self, earlier: Knobs) -> bool:
        return super().applies(earlier) and earlier.get(OFFLOAD_OPTIMIZER.name) == "cpu"

    def why_not(self, value: Value, setup: Setup) -> str | None:
        reason = None if value in (_ALL, base_percent(setup)) else _why_not_partial(setup)
        return reason and f"{reason}. Use {_ALL}"

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        if not self.is_on(candidate):
            return None
        percent = int(candidate[self.name])
        if candidate.get(OPTIMIZER.name, _CPU_ADAM) != _CPU_ADAM:
            return (
                f"optimizer={candidate[OPTIMIZER.name]} cannot be offloaded in part, which DeepSpeed does only for "
                f"its own Adam. Use optimizer={_CPU_ADAM}, or {self.name}={_ALL}"
            )
        sub_group_size = int(candidate[SUB_GROUP_SIZE.name])
        if percent != base_percent(setup) and sub_group_size > _largest_sub_group(percent, setup):
            return (
                f"{self.name}={percent} would offload everything, because DeepSpeed keeps only whole sub-groups on "
                f"the device. Use a sub_group_size of at most {_largest_sub_group(percent, setup)}"
            )
        return None

    def make_room_for_pin(self, space: "Space") -> None:
        if not self.is_on(space.pins):
            return
        space.keep_only(ZERO_STAGE, lambda stage: stage in self.stages)
        for knob, needed in ((OFFLOAD_OPTIMIZER, "cpu"), (OPTIMIZER, _CPU_ADAM)):
            if knob.name in space.values and knob.name not in space.pins:
                space.values[knob.name] = [needed]
        if SUB_GROUP_SIZE.name not in space.pins:
            largest = _largest_sub_group(int(space.pins[self.name]), space.setup)
            small_enough = [size for size in space.values[SUB_GROUP_SIZE.name] if int(size) <= largest]
            space.values[SUB_GROUP_SIZE.name] = small_enough or [min(largest, *SUB_GROUP_SIZE.auto_values(space.setup))]

    def leave_out_what_cannot_run(self, space: "Space") -> None:
        if not self.is_on(space.pins):
            return
        candidate = space.nearest({})
        reason = f"{self.name} needs zero_stage=3 and offload_optimizer=cpu"
        if self.applies(candidate):
            reason = self.why_not_with(candidate, space.setup) or ""
        if reason:
            space.refuse(candidate | {self.name: space.pins[self.name]}, reason)
            space.can_run = False

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        values = space.values[self.name]
        return [each for each in values if not self.why_not_with({**earlier, self.name: each}, space.setup)] or values

    def position(self, value: Value) -> float:
        return -int(value)  # as for other knobs, a later value buys speed with memory

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if setup.on_cpu or not self.is_on(candidate):
            return {}
        return dict.fromkeys(("gradients", "optimizer_state"), _ALL)

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        if self.name in candidate and candidate[self.name] != base_percent(setup):  # the base's may have more digits
            set_key(config, RATIO_KEY, int(candidate[self.name]) / _ALL)


def _largest_sub_group(percent: int, setup: Setup) -> int:
    """Gives the size above which there are too few sub-groups for one to stay on the device."""
    fewest = math.ceil(_ALL / max(1, _ALL - percent))
    return max(1, setup.trainable_shard // fewest)


def _why_not_partial(setup: Setup) -> str | None:
    """Says why the part on the device would not run, or would not train as the part on the host does."""
    if setup.has_scripts_optimizer or OPTIMIZER.why_not(_CPU_ADAM, setup):
        return "partial offload needs DeepSpeed's CPU Adam, which this job cannot have"
    if not setup.capabilities.can_schedule_partial_offload:
        library = setup.capabilities.library("deepspeed")
        return f"{library} does not apply the learning rate's schedule to the part on the device"
    if get_key(setup.base, "optimizer.params.bias_correction") is False:
        return "torch's Adam, which updates the part on the device, cannot do without bias_correction"
    clashing = [key for key in _CLASHING_KEYS if get_key(setup.base, key)]
    clashing += [key for key in _CLASHING_SECTIONS if get_key(setup.base, key) is not None]
    return f"partial offload does not go with the base config's {clashing[0]}" if clashing else None


OFFLOAD_RATIO = OffloadRatio()
KNOBS = (OFFLOAD_RATIO,)
