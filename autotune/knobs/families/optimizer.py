"""The optimizer: which implementation of AdamW trains, or on request which other algorithm."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from autotune.knobs import optimizer_block, optimizer_rules
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER
from autotune.knobs.families.zero import SUB_GROUP_SIZE, ZERO_STAGE
from autotune.knobs.kinds import WordKnob
from autotune.knobs.knob import Knobs
from autotune.spec.data import Candidate, Config, Value
from autotune.spec.notes import NoteKind
from autotune.spec.optimizer_config import optimizer_is_a_knob, optimizer_of
from autotune.spec.optimizers import (
    ADAMW,
    ADAMW_IMPLEMENTATIONS,
    ALGORITHMS,
    OPTIMIZER_KNOB,
    algorithm_in,
    algorithm_of,
    why_not_installed,
)
from autotune.spec.setup import Setup

if TYPE_CHECKING:
    from autotune.knobs.space import Space

FUSED_TORCH_ADAM = "adamw_torch_fused"  # it runs everywhere and needs no build, so it stands in for the others
_DEEPSPEED_ADAMS = ("adamw_fused", "adamw_cpu")
# By stage, least memory first. Only whole matrices let Adafactor factor, and on a flat shard it needs two
# temporaries as large as that, which stage 3's sub-groups keep small.
_LEANEST_FIRST = {
    0: ("adafactor", "adamw_8bit", "lion", "adam_mini", "muon", FUSED_TORCH_ADAM),
    1: ("adamw_8bit", "lion", "adam_mini", FUSED_TORCH_ADAM, "muon", "adafactor"),
    2: ("adamw_8bit", "lion", "adam_mini", FUSED_TORCH_ADAM, "muon", "adafactor"),
    3: ("adamw_8bit", "lion", "adafactor", "adam_mini", FUSED_TORCH_ADAM, "muon"),
}


class Optimizer(WordKnob):
    """Chooses the optimizer. Its algorithm stays the user's unless `--optimizers` names others."""

    name = OPTIMIZER_KNOB
    meaning = (
        "The implementation of Adam: torch's `adamw_torch` and `adamw_torch_fused`, "
        "DeepSpeed's `adamw_fused` and (under offload) `adamw_cpu`. On request [another algorithm](optimizers.md): "
        "`adafactor`, `adam_mini`, `adamw_8bit`, `lion` or `muon`."
    )
    words = (*ADAMW_IMPLEMENTATIONS, *ALGORITHMS)
    unexplained_speed = 0.03  # dry runs count its traffic, and do not know how well each kernel moves it

    def algorithms(self, space: "Space") -> list[str]:
        """Names the algorithms that a space has."""
        return list(dict.fromkeys(algorithm_of(value) for value in space.values.get(self.name, [ADAMW])))

    def leanest(self, earlier: Knobs, space: "Space") -> str | None:
        """Gives the optimizer that should need the least memory of those that run with the earlier knobs."""
        running = {algorithm_of(value) for value in space.choices(self.name, earlier)}
        return next((name for name in _LEANEST_FIRST[ZERO_STAGE.of(earlier)] if algorithm_of(name) in running), None)

    def auto_values(self, setup: Setup) -> Sequence[Value]:
        if setup.on_cpu:  # DeepSpeed's two take a minute or more each to compile, which CPU ranks do not repay
            return [name for name in ADAMW_IMPLEMENTATIONS if name not in _DEEPSPEED_ADAMS]
        return ADAMW_IMPLEMENTATIONS

    def base_value(self, setup: Setup) -> Value | None:
        return optimizer_of(setup.base) if optimizer_is_a_knob(setup.base) else None

    def why_not(self, value: Value, setup: Setup) -> str | None:
        return optimizer_rules.why_not_optimizer(value, setup)

    def why_not_with(self, candidate: Candidate, setup: Setup) -> str | None:
        is_offloaded = OFFLOAD_OPTIMIZER.is_on(candidate)
        if candidate[self.name] == "adamw_cpu" and not is_offloaded:
            return "optimizer=adamw_cpu needs offload_optimizer=cpu or nvme, under zero_stage 1 to 3"
        if candidate[self.name] == "adamw_fused" and is_offloaded:
            return "optimizer=adamw_fused cannot update offloaded state. Use adamw_cpu"
        return optimizer_rules.why_not_algorithm(candidate, setup)

    def baseline_value(self, baseline: Candidate, is_given: bool, space: "Space") -> Value:
        setup, wanted = space.setup, self.settled(baseline)[self.name]
        is_deepspeeds_lion = wanted == "lion" == optimizer_of(setup.base) and setup.base.get("optimizer")
        if is_deepspeeds_lion and optimizer_rules.needs_package(baseline, setup):
            text = "The Lion of bitsandbytes stands in for DeepSpeed's, which cannot be built here."
            space.note(NoteKind.STAND_IN, text)
        if is_given or wanted not in _DEEPSPEED_ADAMS or self.why_not(FUSED_TORCH_ADAM, setup):
            return baseline[self.name]
        if self.why_not(wanted, setup):
            cause = "cannot be built here"
        elif setup.on_cpu:
            cause = "is slow to build for a CPU"
        else:
            return baseline[self.name]
        if not setup.base_is_stock:
            space.note(
                NoteKind.STAND_IN, f"torch's fused Adam stands in for the base config's {wanted}, which {cause}."
            )
        return FUSED_TORCH_ADAM

    def settled(self, candidate: Candidate) -> Candidate:
        """DeepSpeed picks between its two Adams by where the state lives."""
        if candidate.get(self.name) not in _DEEPSPEED_ADAMS:
            return candidate
        return candidate | {self.name: "adamw_cpu" if OFFLOAD_OPTIMIZER.is_on(candidate) else "adamw_fused"}

    def expand_auto(self, baseline: Value, setup: Setup) -> list[Value]:
        values = super().expand_auto(baseline, setup)
        return [value for value in values if algorithm_of(value) == algorithm_of(baseline)]

    def listed_values(self, listed: list[Value] | None, baseline: Value, setup: Setup) -> list[Value] | None:
        if not setup.optimizers:
            return listed
        added: list[Value] = [name for name in setup.optimizers if name != ADAMW]
        if ADAMW in setup.optimizers and algorithm_of(baseline) != ADAMW:
            added += [value for value in self.auto_values(setup) if not self.why_not(value, setup)]
        return [*(listed or [baseline]), *added]

    def make_room_for_pin(self, space: "Space") -> None:
        if space.values.get(self.name) != ["adamw_cpu"] or space.is_free(self):
            return
        space.keep_only(ZERO_STAGE, lambda stage: stage in OFFLOAD_OPTIMIZER.stages)
        if space.values[OFFLOAD_OPTIMIZER.name] == ["none"] and OFFLOAD_OPTIMIZER.name not in space.pins:
            space.values[OFFLOAD_OPTIMIZER.name] = ["cpu"]

    def leave_out_what_cannot_run(self, space: "Space") -> None:
        """Leaves out the stages under which none of the algorithms runs."""
        setup = space.setup
        if setup.optimizers and self.name not in space.values:
            reason = space.why_not_value(self, setup.optimizers[0])
            space.note(NoteKind.NO_EFFECT, f"--optimizers has no effect: {reason}.")
        if self.algorithms(space) == [ADAMW]:
            return
        smallest_sub_group = {SUB_GROUP_SIZE.name: space.values[SUB_GROUP_SIZE.name][0]}
        running_stages: set[Value] = set()
        refused: dict[str, Candidate] = {}
        for corner in self._corners(space):
            is_adamw = corner[self.name] not in ALGORITHMS
            if is_adamw or not space.why_not(corner | smallest_sub_group):
                running_stages.add(ZERO_STAGE.of(corner))
            reason = None if is_adamw else space.why_not(corner)
            if reason:
                refused[reason] = corner
        for reason, corner in refused.items():
            space.refuse(corner, reason)
        space.keep_only(ZERO_STAGE, lambda stage: stage in running_stages)
        space.can_run = space.can_run and bool(running_stages)

    def choices(self, earlier: Knobs, space: "Space") -> list[Value]:
        if not self._always_runs(space):
            return self._running(earlier, space) or space.values[self.name][:1]
        adams = self._adams(earlier, space)
        if self.algorithms(space) == [ADAMW]:
            return adams
        return adams + [value for value in self._running(earlier, space) if value in ALGORITHMS]

    def has_a_value_that_runs(self, earlier: Knobs, space: "Space") -> bool:
        return self._always_runs(space) or bool(self._running(earlier, space))

    def why_not_installed(self, space: "Space") -> str | None:
        candidates = (space.baseline, *self._corners(space))
        wanted = [knobs[self.name] for knobs in candidates if optimizer_rules.needs_package(knobs, space.setup)]
        reason = why_not_installed(wanted, space.setup.hardware.versions)
        return reason and f"{self.name}={reason}"

    def closest(self, wanted: Value, choices: list[Value], baseline: Value) -> Value:
        """Changes the algorithm only where it must."""
        for kept in (wanted, baseline):
            same_algorithm = [value for value in choices if algorithm_of(value) == algorithm_of(kept)]
            if same_algorithm:
                return same_algorithm[-1]
        return choices[-1]

    def unseen_work(self, candidate: Knobs) -> object:
        return algorithm_in(candidate)

    def remedies(self, candidate: Knobs, setup: Setup) -> dict[str, Value]:
        if candidate.get(self.name) == "adamw_torch":  # which needs a temporary as large as its state
            return {"optimizer_state": FUSED_TORCH_ADAM}
        return {}

    def write(self, config: Config, candidate: Candidate, setup: Setup) -> None:
        if self.name in candidate:
            optimizer_block.write_optimizer(config, candidate, setup)

    def user_steps(self, candidate: Candidate, config: Config, setup: Setup) -> list[str]:
        return [f"optimizer: {step}" for step in optimizer_block.client_steps(candidate, config)]

    def trainer_arguments(self, candidate: Candidate, config: Config, setup: Setup) -> Config:
        if candidate[self.name] == "adamw_cpu" or config.get("optimizer"):  # offload, or the config, brings it
            return {}
        return {"optim": candidate[self.name]}

    def _always_runs(self, space: "Space") -> bool:
        """A free AdamW has an implementation for every stage and offload."""
        return space.is_free(self) and ADAMW in self.algorithms(space)

    def _running(self, earlier: Knobs, space: "Space") -> list[Value]:
        return [value for value in space.values[self.name] if not space.why_not({**earlier, self.name: value})]

    def _adams(self, earlier: Knobs, space: "Space") -> list[Value]:
        """Gives the implementations of AdamW that suit where the state lives."""
        setup = space.setup
        values = [value for value in space.values[self.name] if value not in ALGORITHMS]
        if OFFLOAD_OPTIMIZER.is_on(earlier) and not setup.on_cpu and not self.why_not("adamw_cpu", setup):
            values = ["adamw_cpu"]  # torch's Adam on the host is several times slower
        settled = dict.fromkeys(self.settled({**earlier, self.name: value})[self.name] for value in values)
        return [value for value in settled if not self.why_not(value, setup)] or [FUSED_TORCH_ADAM]

    def _corners(self, space: "Space") -> Iterator[Candidate]:
        """Gives each optimizer under each stage and offload. With the sub-groups, that decides whether it runs."""
        if self.name not in space.values:
            return
        names = (ZERO_STAGE.name, OFFLOAD_OPTIMIZER.name, self.name)
        for values in itertools.product(*(space.values[name] for name in names)):
            yield space.near_baseline_with(dict(zip(names, values, strict=True)))


OPTIMIZER = Optimizer()
KNOBS = (OPTIMIZER,)
