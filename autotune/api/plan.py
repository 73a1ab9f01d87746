"""`autotune.plan`."""

import os
import signal
import time
from typing import Any

from autotune.inputs.job import read_job
from autotune.spec.prediction import PlanAnswer
from autotune.tuning.planning import Planning, parse_find
from autotune.tuning.reading import read_in_time


def plan(job: str | os.PathLike[str] | None = None, /, *, find: str | None = None, **options: Any) -> PlanAnswer:
    """Searches on dry runs alone, for hardware that need not be at hand. Nothing is measured.

    `find` may be "gpus" for the fewest devices that would fit, or "seq_len" for the longest sequence.
    """
    started = time.monotonic()
    wanted = parse_find(find)
    planning = Planning(read_in_time(read_job(job, options), started), wanted, started)
    answer = planning.execute()
    if planning.budget.signal:
        signal.raise_signal(planning.budget.signal)  # the plan is saved, and the caller must not go on
    return answer
