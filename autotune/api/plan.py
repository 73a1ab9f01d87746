"""`autotune.plan`."""

import os
from typing import Any

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.spec.prediction import PlanAnswer
from autotune.tuning.planning import parse_find, plan_job


def plan(job: str | os.PathLike[str] | None = None, /, *, find: str | None = None, **options: Any) -> PlanAnswer:
    """Searches on dry runs alone, for hardware that need not be at hand. Nothing is measured.

    `find` may be "gpus" for the fewest devices that would fit, or "seq_len" for the longest sequence.
    """
    wanted = parse_find(find)
    return plan_job(Inputs.read(read_job(job, options)), wanted)
