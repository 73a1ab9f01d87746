"""Which knob matters: what each of the winner's values gains or costs, against another value."""

import math
from collections.abc import Sequence

from autotune.knobs.families.allocator import EXPANDABLE_SEGMENTS
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import KNOBS
from autotune.knobs.space import Identity, Space
from autotune.search.advisor import Advisor
from autotune.search.speed_model import SpeedModel
from autotune.spec.data import Candidate, Value
from autotune.spec.optimizers import algorithm_in
from autotune.spec.outcome import Effect
from autotune.spec.record import Record

MIN_EFFECT = 0.02  # in log speed; no machine repeats a timing better than this
_CLEAR_IN_DEVIATIONS = 2  # about 95%


def alternatives(space: Space, winner: Candidate, records: list[Record]) -> dict[str, Candidate]:
    """Gives, for each knob that was searched, the winner with another value for it."""
    measured = {space.identity(record.knobs) for record in records if record.speed}
    found = {}
    for name in winner:
        alternative = _alternative(space, winner, name, measured)
        if alternative:
            found[name] = alternative
    return found


def predictable_alternatives(space: Space, winner: Candidate, records: list[Record]) -> dict[str, Candidate]:
    """Gives those of the `alternatives` whose effect a dry run can show."""
    found = alternatives(space, winner, records)
    return {name: knobs for name, knobs in found.items() if KNOBS[name].has_predicted_speed}


def _alternative(space: Space, winner: Candidate, name: str, measured: set[Identity]) -> Candidate | None:
    """Prefers a value that was measured, then the baseline's, and then the nearest."""
    choices = space.choices(name, winner)
    here = choices.index(winner[name]) if winner[name] in choices else 0
    ranked = []
    for position, value in enumerate(choices):
        knobs = None if value == winner[name] else _changed(space, winner, name, value)
        if knobs and space.identity(knobs) != space.identity(winner):
            is_unmeasured = space.identity(knobs) not in measured
            rank = (is_unmeasured, knobs[name] != space.baseline.get(name), abs(position - here))
            ranked.append((rank, knobs))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _changed(space: Space, winner: Candidate, name: str, value: Value) -> Candidate | None:
    """Changes one knob, and what must follow it. A baseline that wins from outside the space keeps its other values."""
    near = space.nearest(winner | {name: value})
    if name != ZERO_STAGE.name and ZERO_STAGE.of(near) != ZERO_STAGE.of(winner):
        return None  # the effect would be that of the stage too
    if name != OPTIMIZER.name and algorithm_in(near) != algorithm_in(winner):
        return None  # or that of the algorithm
    may_change = (name, *KNOBS[name].followers)
    return {key: near[key] if key in may_change else winner.get(key, near[key]) for key in near}


def knob_effects(
    advisor: Advisor, winner: Record, records: list[Record], between_runs: float, known: Sequence[Effect] = ()
) -> list[Effect]:
    """Gives the effects by the search's records, else by the advisor's dry runs, else as `known`. Largest first."""
    space, model = advisor.space, SpeedModel(advisor.space, records, between_runs)
    measured = {space.identity(record.knobs): record for record in records if record.speed}
    ran_out = {space.identity(record.knobs) for record in records if record.launched and record.out_of_memory}
    effects = []
    for name, knobs in alternatives(space, winner.knobs, records).items():
        trial = measured.get(space.identity(knobs))
        estimate = advisor.explorer.found.get(space.identity(knobs))
        if trial:
            gain = math.log(winner.speed / trial.speed)
            noises = [model.noise_in(record) for record in (winner, trial)]
            doubt = _CLEAR_IN_DEVIATIONS * math.hypot(*noises)
            extra_bytes = (winner.peak_bytes or 0) - (trial.peak_bytes or 0)
            other_fits = not trial.out_of_memory
        elif estimate and winner.estimate and KNOBS[name].has_predicted_speed:
            (gain,), (doubt,) = model.gains([winner.estimate], estimate)
            extra_bytes = winner.estimate.peak_bytes - estimate.peak_bytes
            other_fits = advisor.gate.load(estimate) <= 1
        elif name == EXPANDABLE_SEGMENTS.name and space.identity(knobs) in ran_out:  # the work is the same
            gain, doubt, extra_bytes, other_fits = 0.0, 0.0, 0, False
        else:
            continue
        effects.append(
            Effect(
                knob=name,
                value=winner.knobs[name],
                against=knobs[name],
                basis="measured" if trial else "predicted",
                speed_ratio=math.exp(gain),
                is_clear=abs(gain) > max(doubt, MIN_EFFECT),
                extra_bytes=extra_bytes,
                other_fits=other_fits,
            )
        )
    shown = {effect.knob for effect in effects}
    effects += [effect for effect in known if effect.knob not in shown]
    return sorted(effects, key=lambda effect: (not effect.is_clear, -abs(math.log(effect.speed_ratio))))


def front(records: list[Record]) -> list[int]:
    """Gives the numbers of the trials that no other beats in both speed and memory, smallest first."""
    numbers, fastest = [], 0.0
    trained = [record for record in records if record.trained]
    for record in sorted(trained, key=lambda record: (record.peak_bytes or 0, -record.speed)):
        if record.speed > fastest:
            numbers.append(record.number)
            fastest = record.speed
    return numbers
