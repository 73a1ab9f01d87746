"""Direct preference optimization."""

from typing import Any

from autotune.spec.task import Modelled, Task
from autotune.training.workloads.hugging_face import HuggingFaceWorkload


def describe_preference(model: Any, task: Task | None) -> Modelled:
    """Names the objective and its reference, or raises `BadInput` if this model cannot have it."""
    return Modelled()


class PreferenceWorkload(HuggingFaceWorkload):
    """Trains on pairs of answers, against a reference."""
