"""Moving ZeRO's shards from the device to the host, or on to NVMe."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.knobs.families.zero import SHARDED_STAGES, ZERO_STAGE
from autotune.knobs.kinds import WordKnob
from autotune.knobs.knob import HOST, Knobs
from autotune.spec.data import Candidate, Config, Value, get_key, set_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.errors import BadInput
from autotune.spec.estimate import Caveat
from autotune.spec.setup import Setup
from autotune.spec.units import is_flag, parse_flag

if TYPE_CHECKING:
    from autotune.knobs.space import Space

# The optimizer's rules come before the knob for partial offload, and must know of it.
RATIO_KNOB = "offload_ratio"
RATIO_KEY = f"{ZERO}.offload_optimizer.ratio"


class Offload(WordKnob):
    """Chooses where one kind of shard lives. Its name is also that of its section in the config."""

    words = ("none", "cpu", "nvme")
    default = "none"
    off_value = "none"
    lean_value = "none"
    usual_saving = 0.9
    moves: tuple[str, ...]  # the categories of memory that leave the device

    def parse(self, value: object) -> Value:
        if not is_flag(value):
            return super().parse(value)
        if parse_flag(value):
            raise BadInput(f"'{value}' does not say where to offload to. Write cpu or nvme.")
        return "none"

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        if setup.on_cpu:  # host and device are one, so offload saves nothing
            return ["none"]
        return ["none", "cpu", "nvme"] if setup.nvme_path else ["none", "cpu"]

    def is_on(self, candidate: Knobs) -> bool:
        return self.applies(candidate) and super().is_on(candidate)

    def why_not(self, value: Value, setup: Setup) -> str | None:
        if value == "nvme" and not setup.nvme_path:
            return "NVMe offload needs a folder. Give --nvme-path"
        if value == "nvme" and not setup.hardware.has_async_io:
            return "NVMe offload needs libaio and a C++ compiler. Install them, or use cpu"
        return None

    def make_room_for_pin(self, space: "Space") -> None:
        device = space.pins.get(self.name, "none")
        if device != "none":
            stages = (3,) if device == "nvme" else self.stages
            space.keep_only(ZERO_STAGE, lambda stage: stage in stages)

    def for_dry_run(self, value: Value) -> tuple[Value, Caveat | None]:
        if value == "nvme":
            return "cpu", Caveat("NVMe offload cannot be dry-run", "for host offload")
        return value, None

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if setup.on_cpu:
            return {}
        return {HOST: "none"} if self.is_on(candidate) else dict.fromkeys(self.moves, "cpu")

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        zero = config[ZERO]
        device = candidate.get(self.name, "none")
        # One left on under a stage that ignores it would still change the optimizer that DeepSpeed picks.
        if device != "none" or zero.get(self.name):
            set_key(zero, f"{self.name}.device", device)
        if device == "nvme":
            set_key(zero, f"{self.name}.nvme_path", setup.nvme_path)


class OffloadOptimizer(Offload):
    """Chooses where the optimizer's state, the master weights and the gradients live."""

    name = "offload_optimizer"
    meaning = "Where optimizer state lives: `none` (the device), `cpu` or `nvme`."
    key = f"{ZERO}.offload_optimizer.device"
    stages = SHARDED_STAGES
    followers = ("optimizer",)
    moves = ("gradients", "optimizer_state")

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        if candidate[self.name] == "nvme" and ZERO_STAGE.of(candidate) != 3:
            return "offload_optimizer=nvme needs zero_stage=3. Lower stages treat it as cpu"
        return None

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        values = space.values[self.name]
        if ZERO_STAGE.of(earlier) != 3 and values != ["nvme"]:
            values = [value for value in values if value != "nvme"]
        return [value for value in values if space.followers_can_run(self, {**earlier, self.name: value})] or values

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        super().write(config, candidate, setup)
        section = config[ZERO].get(self.name)
        if section and ZERO_STAGE.of(candidate) != 3:
            section.pop("ratio", None)  # DeepSpeed refuses partial offload in lower stages


class OffloadParam(Offload):
    """Chooses where stage 3 keeps its shards of the parameters."""

    name = "offload_param"
    meaning = "Where parameter shards live: `none` (the device), `cpu` or `nvme`."
    key = f"{ZERO}.offload_param.device"
    stages = (3,)
    moves = ("parameters",)


def as_percent(ratio: float) -> int:
    """Turns DeepSpeed's ratio into a whole percentage. It rounds down, because 0.999 is partial too."""
    return math.floor(round(100 * ratio, 6))


def base_percent(setup: Setup) -> int:
    """Gives the percentage of the optimizer that the base config offloads, if it offloads any."""
    return as_percent(float(get_key(setup.base, RATIO_KEY, 1)))


def is_offloaded_in_part(candidate: Knobs, setup: Setup) -> bool:
    """Tells whether some of the optimizer stays on the device. Without the knob, the base config decides that."""
    can_be_partial = ZERO_STAGE.of(candidate) == 3 and OFFLOAD_OPTIMIZER.is_on(candidate)
    return can_be_partial and candidate.get(RATIO_KNOB, base_percent(setup)) != 100


OFFLOAD_OPTIMIZER = OffloadOptimizer()
OFFLOAD_PARAM = OffloadParam()
KNOBS = OFFLOADS = (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM)
