"""Which knob matters: what each of the winner's values gains or costs, against another value."""

import math

from autotune.search.advisor import Advisor
from autotune.search.speed_model import SpeedModel
from autotune.spec.data import Candidate, Value
from autotune.spec.optimizers import algorithm_of
from autotune.spec.outcome import Effect
from autotune.spec.record import Record
from autotune.spec.space import Space

LEAST_EFFECT = 0.02


def alternatives(space: Space, winner: Candidate, records: list[Record]) -> dict[str, Candidate]:
    """Per knob, the winner with another value: one that was measured, else the baseline's, else the next."""
    measured = {space.identity(record.knobs) for record in records if record.tokens_per_s}
    found = {}
    for name, value in winner.items():
        choices = space.choices(name, winner)
        here = choices.index(value) if value in choices else 0
        changed = [(i, _with(space, winner, name, other)) for i, other in enumerate(choices) if other != value]
        others = [(i, knobs) for i, knobs in changed if knobs and space.identity(knobs) != space.identity(winner)]
        if others:
            ranks = [
                (space.identity(knobs) not in measured, knobs[name] != space.baseline.get(name), abs(i - here))
                for i, knobs in others
            ]
            found[name] = others[ranks.index(min(ranks))][1]
    return found


def _with(space: Space, winner: Candidate, name: str, value: Value) -> Candidate | None:
    """One knob changed, and what must follow it. The baseline can win from outside the space, and keeps its values."""
    near = space.nearest(winner | {name: value})
    if name != "zero_stage" and near["zero_stage"] != winner["zero_stage"]:
        return None
    if name != "optimizer" and algorithm_of(near.get("optimizer")) != algorithm_of(winner.get("optimizer")):
        return None  # the effect would be that of the algorithm too
    following = ("optimizer", "offload_optimizer") if name in ("zero_stage", "offload_optimizer") else ()
    return {key: near[key] if key in (name, *following) else winner.get(key, near[key]) for key in near}


def knob_effects(advisor: Advisor, winner: Record, records: list[Record], between_runs: float) -> list[Effect]:
    """From the search's records, and whatever dry runs the advisor has made. The largest effect comes first."""
    space, model = advisor.space, SpeedModel(records)
    measured = {space.identity(record.knobs): record for record in records if record.tokens_per_s}
    effects = []
    for name, knobs in alternatives(space, winner.knobs, records).items():
        trial, estimate = measured.get(space.identity(knobs)), advisor.scout.found.get(space.identity(knobs))
        if trial:
            gain = math.log((winner.tokens_per_s or 1) / (trial.tokens_per_s or 1))
            doubt = 2 * math.hypot(*(max(between_runs, model.noise_in(record)) for record in (winner, trial)))
            extra_bytes = (winner.peak_bytes or 0) - (trial.peak_bytes or 0)
        elif estimate and winner.estimate and name != "compile":
            (gain,), (doubt,) = model.gains([winner.estimate], estimate)
            extra_bytes = winner.estimate.peak_bytes - estimate.peak_bytes
        else:
            continue
        effects.append(
            Effect(
                knob=name,
                value=winner.knobs[name],
                against=knobs[name],
                basis="measured" if trial else "predicted",
                speed_ratio=math.exp(gain),
                is_clear=abs(gain) > max(doubt, LEAST_EFFECT),
                extra_bytes=extra_bytes,
                other_fits=not trial.out_of_memory if trial else bool(estimate and advisor.gate.load(estimate) <= 1),
            )
        )
    return sorted(effects, key=lambda effect: (not effect.is_clear, -abs(math.log(effect.speed_ratio))))


def front(records: list[Record]) -> list[int]:
    """The trials that no other beats in both speed and memory, smallest first."""
    numbers, fastest = [], 0.0
    trained = [record for record in records if record.trained]
    for record in sorted(trained, key=lambda record: (record.peak_bytes or 0, -(record.tokens_per_s or 0))):
        if (record.tokens_per_s or 0) > fastest:
            numbers.append(record.number)
            fastest = record.tokens_per_s or 0
    return numbers
