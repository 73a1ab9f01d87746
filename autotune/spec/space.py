"""The candidates of one job."""

import itertools
from collections.abc import Iterator, Mapping

from autotune.spec.data import Candidate, Config, Value
from autotune.spec.ds_config import knobs_of_base
from autotune.spec.errors import BadInput
from autotune.spec.knobs import KNOBS, applies, effect_of, in_elements, show_value
from autotune.spec.optimizer_block import TORCH_OPTIMIZERS, offloads_optimizer, optimizer_of
from autotune.spec.optimizer_rules import needs_package
from autotune.spec.optimizers import ADAMW, ALGORITHMS, algorithm_of, why_not_installed
from autotune.spec.rules import why_not_together, why_not_value
from autotune.spec.setup import Setup
from autotune.spec.space_file import AUTO, Listing

Identity = tuple[tuple[str, Value], ...]
_SWITCHES = ("offload_optimizer", "offload_param", "offload_activations")
_DEEPSPEED_OPTIMIZERS = ("adamw_fused", "adamw_cpu")


class Space:
    """The values that each knob may take, and the baseline that a search starts from."""

    def __init__(self, setup: Setup, listing: Listing, baseline: Candidate, pins: Candidate) -> None:
        self.setup = setup
        self.given: Config = {"knobs": listing, "baseline": baseline, "set": pins}
        self.notes: list[str] = []
        self.pins = self._checked(pins, "set")
        self._today = self._baseline_values(self._checked(baseline, "baseline"))
        self._optimizer_is_free = "optimizer" not in pins and AUTO in listing.get("optimizer", [AUTO])
        self.values = {name: self._values(name, listing.get(name)) for name in KNOBS if name in self._today}
        self.algorithms = list(dict.fromkeys(map(algorithm_of, self.values.get("optimizer", [ADAMW]))))
        self.baseline = self._with_matching_optimizer(self._applying(self._today))
        self._prune_to_pins()
        self.invalid: list[tuple[Candidate, str]] = []  # a candidate for each reason why some cannot run
        self.can_run = self._prune_to_what_runs()

    def why_not_installed(self) -> str | None:
        """Trials need an optimizer's package, and dry runs do not."""
        if not (versions := self.setup.hardware.versions):  # a card that is only assumed
            return None
        wanted = [knobs for knobs in (self.baseline, *self._corners()) if needs_package(knobs, self.setup)]
        return why_not_installed([knobs["optimizer"] for knobs in wanted], versions)

    def choices(self, name: str, earlier: Mapping[str, Value]) -> list[Value]:
        """The values of a knob that make a difference, given the knobs before it. Empty if it does not apply."""
        if name not in self.values or not applies(name, earlier) or (KNOBS[name].inert and name not in self.pins):
            return []
        values = self.values[name]
        if self._is_moot(name, earlier):
            return [self._today[name] if self._today[name] in values else values[-1]]
        if name == "optimizer":
            return self._optimizers(dict(earlier))
        if name == "offload_optimizer" and earlier["zero_stage"] != 3 and values != ["nvme"]:
            values = [value for value in values if value != "nvme"]
        if name == "offload_optimizer" and self._optimizer_may_not_run:
            values = [value for value in values if self._optimizers_that_run({**earlier, name: value})] or values
        return values

    def nearest(self, wanted: Mapping[str, Value]) -> Candidate:
        """The candidate closest to `wanted`. Knobs that it lacks stay close to the baseline."""
        candidate: Candidate = {}
        for name in self.values:
            if choices := self.choices(name, candidate):
                candidate[name] = self._closest(name, wanted.get(name, self._today[name]), choices)
        return candidate

    def candidates(self, earlier: Candidate | None = None, position: int = 0) -> Iterator[Candidate]:
        """Every candidate, once. There can be millions."""
        names = list(self.values)
        earlier = earlier or {}
        if position == len(names):
            yield earlier
            return
        choices = self.choices(names[position], earlier)
        for chosen in [{names[position]: value} for value in choices] or [{}]:
            yield from self.candidates(earlier | chosen, position + 1)

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """Those one step away in one knob. The steps that usually buy speed with memory come first."""
        for step in (1, -1):
            for name, value in candidate.items():
                choices = self.choices(name, candidate)
                if value in choices:
                    here = choices.index(value)
                    if isinstance(value, str) or name == "zero_stage":
                        others = choices if step == -1 else []
                    elif name == "checkpointing":
                        others = [choices[i] for i in (here - step,) if 0 <= i < len(choices)]
                    else:
                        others = [choices[i] for i in (here + step, -1) if 0 <= here + step < len(choices)]
                    yield from (self.nearest(candidate | {name: other}) for other in others if other != value)

    def identity(self, candidate: Candidate) -> Identity:
        """Equal for candidates that cannot differ for this job."""
        return tuple(
            (name, effect_of(name, candidate[name], self.setup))
            for name, knob in KNOBS.items()
            if name in candidate and not knob.inert and not self._is_moot(name, candidate)
        )

    def obeys_pins(self, candidate: Candidate) -> bool:
        ours = dict(self.identity(candidate))
        # A size that does not apply agrees with any pin, but an offload that does not apply is off.
        ours |= {name: KNOBS[name].default or False for name in _SWITCHES if name not in candidate}
        pinned = {name: effect_of(name, value, self.setup) for name, value in self.pins.items()}
        return all(ours.get(name, effect) == effect for name, effect in pinned.items())

    @property
    def _optimizer_may_not_run(self) -> bool:
        """A free AdamW has an implementation for everything."""
        return "optimizer" in self.values and not (self._optimizer_is_free and ADAMW in self.algorithms)

    def _is_moot(self, name: str, earlier: Mapping[str, Value]) -> bool:
        if name == "max_live_parameters":  # it only caps prefetching
            return earlier["prefetch_bucket_size"] == 0
        return name == "overlap_comm" and earlier["zero_stage"] == 3 and self.setup.on_cpu  # a CPU has no streams

    def _checked(self, values: Candidate, option: str) -> Candidate:
        checked = {name: in_elements(value, self.setup) for name, value in values.items()}
        for name, value in checked.items():
            if reason := why_not_value(name, value, self.setup):
                raise BadInput(f"{option}: {name}={show_value(value)}: {reason}.")
        return checked

    def _baseline_values(self, given: Candidate) -> Candidate:
        values = knobs_of_base(self.setup) | given
        matched = self._with_matching_optimizer(values).get("optimizer")
        if matched == optimizer_of(self.setup.base) == "lion" and self.setup.base.get("optimizer"):
            if needs_package(values, self.setup):
                self.notes.append("The Lion of bitsandbytes stands in for DeepSpeed's, which cannot be built here.")
        elif matched in _DEEPSPEED_OPTIMIZERS and "optimizer" not in given:
            unbuildable = why_not_value("optimizer", matched, self.setup)
            if (self.setup.on_cpu or unbuildable) and not why_not_value("optimizer", "adamw_torch_fused", self.setup):
                values["optimizer"] = "adamw_torch_fused"
                cause = "cannot be built here" if unbuildable else "is slow to build for a CPU"
                if not self.setup.base_is_stock:
                    self.notes.append(f"torch's fused Adam stands in for the base config's {matched}, which {cause}.")
        return values

    def _values(self, name: str, listed: list[Value] | None) -> list[Value]:
        today, knob = self._today[name], KNOBS[name]
        if knob.inert and (name in self.pins or listed):
            self.notes.append(f"{name} is inert in the installed DeepSpeed, so it is not searched.")
        if name in self.pins:
            return [self.pins[name]]
        auto = [today, *knob.auto(self.setup)] if listed else []
        if name == "optimizer":
            auto = [value for value in auto if algorithm_of(value) == algorithm_of(today)]
            listed = [*(listed or [today]), *self._added_optimizers(today)] if self.setup.optimizers else listed
        if listed is None:
            return [today]
        values = []
        for value in (in_elements(value, self.setup) for value in listed):
            if value == AUTO:
                values += [each for each in auto if not why_not_value(name, each, self.setup)]
            elif reason := why_not_value(name, value, self.setup):
                if not any(other == AUTO or not why_not_value(name, other, self.setup) for other in listed):
                    raise BadInput(f"space: {name}={show_value(value)}: {reason}.")
                self.notes.append(f"{name}={show_value(value)} is not searched: {reason}.")
            else:
                values.append(value)
        distinct: dict[Value, Value] = {}
        for value in values or [today]:
            distinct.setdefault(effect_of(name, value, self.setup), value)
        return sorted(distinct.values(), key=lambda value: _position(name, value))

    def _added_optimizers(self, today: Value) -> list[Value]:
        added: list[Value] = [name for name in self.setup.optimizers if name != ADAMW]
        if ADAMW in self.setup.optimizers and algorithm_of(today) != ADAMW:
            implementations = KNOBS["optimizer"].auto(self.setup)
            added += [value for value in implementations if not why_not_value("optimizer", value, self.setup)]
        return added

    def _corners(self) -> Iterator[Candidate]:
        """Each optimizer under each stage and offload, which with the sub-groups is all that decides if it runs."""
        if "optimizer" not in self.values:
            return
        rest = {name: self._closest(name, self._today[name], values) for name, values in self.values.items()}
        names = ("zero_stage", "offload_optimizer", "optimizer")
        for values in itertools.product(*(self.values[name] for name in names)):
            yield self._applying(rest | dict(zip(names, values, strict=True)))

    def _prune_to_what_runs(self) -> bool:
        """Leaves out the stages under which none of the algorithms runs. False if that is all of them."""
        if self.setup.optimizers and "optimizer" not in self.values:
            reason = why_not_value("optimizer", self.setup.optimizers[0], self.setup)
            self.notes.append(f"--optimizers has no effect: {reason}.")
        if self.algorithms == [ADAMW]:
            return True
        stages, invalid = set(), {}
        for corner in self._corners():
            smallest = {"sub_group_size": self.values["sub_group_size"][0]}
            if corner["optimizer"] not in ALGORITHMS or not why_not_together(corner | smallest, self.setup):
                stages.add(corner["zero_stage"])
            if corner["optimizer"] in ALGORITHMS and (reason := why_not_together(corner, self.setup)):
                invalid[reason] = corner
        self.invalid = [(corner, reason) for reason, corner in invalid.items()]
        self.notes += [f"Not searched, because it cannot run: {reason}." for reason in invalid]
        self._keep("zero_stage", [stage for stage in self.values["zero_stage"] if stage in stages])
        return bool(stages)

    def _prune_to_pins(self) -> None:
        """A pin that switches something on holds for every candidate, so what cannot have it is left out."""
        for name in ("offload_optimizer", "offload_param"):
            if (device := self.pins.get(name, "none")) != "none":
                stages = (3,) if device == "nvme" else KNOBS[name].stages
                self._keep("zero_stage", [stage for stage in self.values["zero_stage"] if stage in stages])
        if self.pins.get("offload_activations"):
            self._keep("checkpointing", [value for value in self.values["checkpointing"] if value])
        if self.values.get("optimizer") == ["adamw_cpu"] and not self._optimizer_is_free:
            self._keep("zero_stage", [stage for stage in self.values["zero_stage"] if stage])
            if self.values["offload_optimizer"] == ["none"] and "offload_optimizer" not in self.pins:
                self.values["offload_optimizer"] = ["cpu"]
        for name in self.pins:
            stages = KNOBS[name].stages
            if not any(stage in stages for stage in self.values["zero_stage"]):
                self.notes.append(f"{name} has no effect here: it needs zero_stage {' or '.join(map(str, stages))}.")

    def _keep(self, name: str, values: list[Value]) -> None:
        self.values[name] = values or self.values[name]

    def _optimizers(self, earlier: Candidate) -> list[Value]:
        if self._optimizer_may_not_run:
            return self._optimizers_that_run(earlier) or self.values["optimizer"][:1]
        others = self._optimizers_that_run(earlier) if len(self.algorithms) > 1 else []
        return self._adams(earlier) + [value for value in others if value in ALGORITHMS]

    def _adams(self, earlier: Candidate) -> list[Value]:
        values = [value for value in self.values["optimizer"] if value not in ALGORITHMS]
        if offloads_optimizer(earlier) and not self.setup.on_cpu:
            # torch's Adam on the host is several times slower than DeepSpeed's.
            values = values if why_not_value("optimizer", "adamw_cpu", self.setup) else ["adamw_cpu"]
        matched = [self._with_matching_optimizer(earlier | {"optimizer": value})["optimizer"] for value in values]
        runnable = [value for value in dict.fromkeys(matched) if not why_not_value("optimizer", value, self.setup)]
        return runnable or [TORCH_OPTIMIZERS[1]]

    def _optimizers_that_run(self, earlier: Candidate) -> list[Value]:
        values = self.values["optimizer"]
        return [value for value in values if not why_not_together(earlier | {"optimizer": value}, self.setup)]

    def _closest(self, name: str, wanted: Value, choices: list[Value]) -> Value:
        if wanted in choices:
            return wanted
        if name == "optimizer":  # the algorithm changes only where it must
            for kept in (wanted, self._today[name]):
                if same := [value for value in choices if algorithm_of(value) == algorithm_of(kept)]:
                    return same[-1]
        if isinstance(wanted, str):
            return choices[-1]
        return min(choices, key=lambda value: abs(_position(name, value) - _position(name, wanted)))

    @staticmethod
    def _applying(values: Candidate) -> Candidate:
        return {
            name: values[name]
            for name, knob in KNOBS.items()
            if name in values and applies(name, values) and not knob.inert
        }

    @staticmethod
    def _with_matching_optimizer(candidate: Candidate) -> Candidate:
        """DeepSpeed picks between its two Adams by where the state lives."""
        if candidate.get("optimizer") not in _DEEPSPEED_OPTIMIZERS:
            return candidate
        return candidate | {"optimizer": _DEEPSPEED_OPTIMIZERS[offloads_optimizer(candidate)]}


def _position(name: str, value: Value) -> float:
    """Orders a knob's values. Words keep the order that they came in."""
    if isinstance(value, str):
        return 0
    return 1 / value if name == "checkpointing" and value else value
