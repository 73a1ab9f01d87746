"""Tells a user whose run began under release 0.1.0 that its trials train another model than a new run's would."""

from autotune.inputs.inputs import Inputs
from autotune.launch.estimator import Estimator
from autotune.spec.errors import BadInput
from autotune.spec.facts import ModelFacts
from autotune.spec.setup import Setup
from autotune.tuning.local import model_request


def with_note_on_workload(stored: Setup, inputs: Inputs, estimator: Estimator) -> Setup:
    """Gives the stored setup, with a note if we now build its model otherwise. The run keeps its own workload."""
    if stored.task or stored.script or not stored.model:
        return stored
    request = model_request(inputs)
    then = _in_words(estimator.facts(request.model_copy(update={"task": None})))
    try:
        model = _in_words(estimator.facts(request))
        if model == then:
            return stored
        now = f"A new run would train {model}"
    except BadInput as error:
        now = f"A new run would be refused ({str(error).rstrip('.')})"
    note = f"This run began under a release that trained {then}, and goes on with that. {now}: give another --out."
    return stored.model_copy(update={"notes": list(dict.fromkeys([note, *stored.notes]))})


def _in_words(facts: ModelFacts) -> str:
    weights = f" in {facts.modelled.weights}" if facts.modelled.weights else ""
    images = ", on images too" if facts.images else ""
    return f"{facts.modelled.model_class} with {facts.parameters:,} parameters{weights}{images}"
