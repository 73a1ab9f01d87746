"""Finds out how a script can be dry-run, by trying it."""

import dataclasses
from collections.abc import Callable

from autotune.inputs.inputs import Inputs
from autotune.knobs.space import Space
from autotune.launch.estimator import Estimator
from autotune.spec.estimate import NoEstimate


def with_dry_route(inputs: Inputs, space_of: Callable[[Inputs], Space], estimator: Estimator) -> Inputs:
    """Gives a surveyed job with the best route that works: the script on stretched batches, on its own, or a replay."""
    assert inputs.script
    reason = inputs.script.why_not_dry
    if not reason:
        for stretches in (True, False) if inputs.script.survey.has_input_ids else (False,):
            tried = _changed(inputs, dry_route="script", stretches_batches=stretches)
            space = space_of(tried)
            is_valid = not space.why_not(space.baseline)
            found = estimator(space.setup, space.baseline if is_valid else space.nearest(space.baseline))
            if not isinstance(found, NoEstimate):
                return tried
            reason = found.reason
    return _changed(inputs, dry_route="replay" if inputs.model else None, why_not_dry=reason)


def _changed(inputs: Inputs, **changes: object) -> Inputs:
    assert inputs.script
    return dataclasses.replace(inputs, script=inputs.script.model_copy(update=changes))
