"""Which knob matters, by dry runs alone."""

import math

from autotune.search.effects import LEAST_EFFECT, alternatives
from autotune.search.scout import Scout
from autotune.spec import fit
from autotune.spec.data import Candidate
from autotune.spec.estimate import Estimate
from autotune.spec.outcome import Effect


def one_knob_away(scout: Scout, chosen: Estimate) -> dict[str, Candidate]:
    """At most one candidate per knob. A dry run cannot see what compile gains."""
    return {name: knobs for name, knobs in alternatives(scout.space, chosen.knobs, []).items() if name != "compile"}


def predicted_effects(scout: Scout, chosen: Estimate) -> list[Effect]:
    """From those of `one_knob_away` that the scout has seen. What decides the fit comes first, then the largest."""
    effects = []
    for name, knobs in one_knob_away(scout, chosen).items():
        if other := scout.found.get(scout.space.identity(knobs)):
            ratio = other.step_seconds / chosen.step_seconds
            effects.append(
                Effect(
                    knob=name,
                    value=chosen.knobs[name],
                    against=knobs[name],
                    basis="predicted",
                    speed_ratio=ratio,
                    is_clear=abs(math.log(ratio)) > LEAST_EFFECT,
                    extra_bytes=chosen.peak_bytes - other.peak_bytes,
                    other_fits=fit.share_of_limit(other, scout.space.setup) <= 1,
                )
            )
    return sorted(effects, key=lambda effect: (effect.other_fits, -abs(math.log(effect.speed_ratio))))
