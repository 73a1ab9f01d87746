"""What the space `wide` would bring to a job that did not ask for it, by a few dry runs.

The answer never uses these knobs unasked, because a program that applies only the config would not set them.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from autotune.knobs.families.expert_parallel import EXPERT_PARALLEL
from autotune.knobs.families.loss import LOSS_KERNEL
from autotune.knobs.families.sequence_parallel import SEQUENCE_PARALLEL
from autotune.knobs.families.tiled_mlp import TILED_MLP
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import Knob
from autotune.knobs.registry import describe, knobs_in, why_not_value
from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.spec.data import Candidate, Value
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.notes import Note, NoteKind
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

MAX_DRY_RUNS = 3
_WORTH_SAYING = 1.05  # a smaller predicted speed-up is within the prediction's error
_SMALLER_PEAK = 0.85  # of a config that fits already, where only that one config was asked about
_WORTH_A_DRY_RUN = 0.99  # of the peak; a guess may fit only because it allows less for the allocator
_STAGE_FOR_EXPERTS = 2  # experts that are spread need no gathering


def advice_on_wide(
    space: Space,
    found: list[Estimate],
    estimating: Callable[[Setup, Candidate], Estimate | NoEstimate],
    may_change_others: bool = True,
) -> list[Note]:
    """Gives a note if `wide` should make the job fit, or make it faster. `found` are the job's own dry runs.

    Without `may_change_others` there is one config, which only gains knobs, and a smaller peak is worth a note too.
    """
    setup = space.setup

    def fits(estimate: Estimate) -> bool:
        return fit.share_of_limit(estimate, setup) <= 1

    if not found:
        return []
    best = min(filter(fits, found), key=lambda estimate: estimate.step_seconds, default=None)
    guesses = _Guesses(space)
    candidates = guesses.for_a_search(found, best) if may_change_others else guesses.for_one_config(found[0])
    for origin, knobs in itertools.islice(candidates, MAX_DRY_RUNS):
        wider = estimating(setup, knobs)
        if not isinstance(wider, Estimate) or not fits(wider):
            continue
        if not best:
            return [_note("fits", wider, origin, may_change_others)]
        speed_up = best.step_seconds / wider.step_seconds
        is_smaller = not may_change_others and wider.peak_bytes < _SMALLER_PEAK * best.peak_bytes
        if speed_up >= _WORTH_SAYING or is_smaller:
            return [_note(f"fits, {speed_up:.2f}x predicted", wider, best, may_change_others)]
    return []


def _note(verdict: str, wider: Estimate, compared: Estimate, is_a_search: bool) -> Note:
    changes = {name: value for name, value in wider.knobs.items() if compared.knobs.get(name) != value}
    text = f"With --space wide: {verdict}, with a peak of {format_size(wider.peak_bytes)}, by {describe(changes)}."
    if not is_a_search:
        text += " That is an option of run and plan. To estimate it, give each knob with --set."
    return Note(NoteKind.WIDER_SPACE, text)


Guess = tuple[Estimate, Candidate]  # a finding, and the candidate that it gives with knobs of `wide`


class _Guesses:
    """Picks the candidates that are worth a dry run, from what the peaks of the job's findings are made of."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._setup = space.setup
        self._fused: Candidate = {LOSS_KERNEL.name: "chunked"} if "chunked" in self._values(LOSS_KERNEL) else {}
        self._tiled: Candidate = {TILED_MLP.name: True} if True in self._values(TILED_MLP) else {}

    def for_a_search(self, found: list[Estimate], best: Estimate | None) -> Iterator[Guess]:
        """Gives the faster findings that were too large, each with the least that may make it fit."""
        smallest = min(found, key=lambda estimate: estimate.peak_bytes)
        yield from self._with_experts_spread(best or smallest)
        seconds_to_beat = best.step_seconds / _WORTH_SAYING if best else math.inf
        faster = [estimate for estimate in found if estimate.step_seconds < seconds_to_beat]
        guesses: list[Guess] = []
        for estimate in sorted(faster, key=lambda estimate: (estimate.step_seconds, estimate.peak_bytes)):
            guesses += itertools.islice(self._that_may_fit(estimate), 1)
        if best:
            yield from guesses
        else:  # the last dry run is kept for the likeliest fit
            yield from guesses[: MAX_DRY_RUNS - 1]
            yield from self._leanest(smallest)

    def for_one_config(self, estimate: Estimate) -> Iterator[Guess]:
        """Gives the config with more and more of what saves memory, if it needs that or is mostly logits."""
        yield from self._with_experts_spread(estimate)
        if fit.share_of_limit(estimate, self._setup) > 1:
            yield from self._that_may_fit(estimate)
        elif estimate.made_of.get("logits", 0) > (1 - _SMALLER_PEAK) * estimate.peak_bytes:
            yield from self._valid(estimate, self._fused)

    def _that_may_fit(self, estimate: Estimate) -> Iterator[Guess]:
        activations = estimate.made_of.get("activations", 0)
        logits = estimate.made_of.get("logits", 0)
        others = estimate.peak_bytes - activations - logits
        shrinking = activations if self._fused else activations + logits
        for size in self._values(SEQUENCE_PARALLEL) or [1]:
            guess = estimate.with_peak(others + shrinking // int(size))
            is_smaller = guess.peak_bytes < _WORTH_A_DRY_RUN * estimate.peak_bytes
            if is_smaller and fit.share_of_limit(guess, self._setup) <= 1:
                yield from self._valid(estimate, self._fused | _split(size))

    def _leanest(self, estimate: Estimate) -> Iterator[Guess]:
        size = max(self._values(SEQUENCE_PARALLEL), default=1)
        return self._valid(estimate, self._fused | self._tiled | _split(size))

    def _with_experts_spread(self, estimate: Estimate) -> Iterator[Guess]:
        in_a_node = [size for size in self._values(EXPERT_PARALLEL) if 1 < int(size) <= self._setup.ranks_per_node]
        if not in_a_node:
            return
        spread = self._fused | {EXPERT_PARALLEL.name: max(in_a_node)}
        if ZERO_STAGE.of(estimate.knobs) == 3 and _STAGE_FOR_EXPERTS in self._space.values[ZERO_STAGE.name]:
            yield from self._valid(estimate, spread | {ZERO_STAGE.name: _STAGE_FOR_EXPERTS})
        yield from self._valid(estimate, spread)

    def _valid(self, estimate: Estimate, changes: Candidate) -> Iterator[Guess]:
        wanted = estimate.knobs | changes
        knobs = {knob.name: wanted[knob.name] for knob in knobs_in(wanted) if knob.applies(wanted)}
        if changes and not self._space.why_not(knobs):
            yield estimate, knobs

    def _values(self, knob: Knob) -> list[Value]:
        """Gives the values that `wide` would draw. A knob that the user or their script has settled has none."""
        setup = self._setup
        if knob.name in self._space.values or (setup.script and knob.name in setup.script.survey.pinned):
            return []
        return [value for value in knob.auto_values(setup) if not why_not_value(knob.name, value, setup)]


def _split(size: Value) -> Candidate:
    return {SEQUENCE_PARALLEL.name: size} if size != 1 else {}
