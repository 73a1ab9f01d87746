"""Makes one estimate in a process of its own, on one core and without a GPU, so that it can run beside a job."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.job import Job
from autotune.inputs.transport import unpack_job
from autotune.launch import gpus
from autotune.service.answers import Answer, shown_sections
from autotune.service.time_limit import GRACE_SECONDS
from autotune.spec.atomic import write_json
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, RunFailed, explain
from autotune.store.run_folder import RunFolder
from autotune.worker import processes

MAX_SECONDS = 120.0  # a job may have to wait for this long

_SETUPS = ("jobs/*/setup.json", "sweeps/*/*/setup.json", "schedules/*/*/setup.json")
_ADVICE_ON_TIME = f"The service gives an estimate {MAX_SECONDS:.0f} s. For longer, run `autotune estimate`."
_LOWEST_PRIORITY = 19
_POLL_SECONDS = 0.1
_REQUEST, _REPLY = "request.json", "reply.json"


class Estimated(Data):
    """How an estimate ended: with an answer, or else with a reason."""

    answer: Answer | None = None
    fits: bool | None = None  # None if there is no limit to hold it against
    reason: str | None = None


def run_estimate(content: Config, service_folder: Path, must_stop: Callable[[], bool]) -> Estimated | None:
    """Estimates a job that the service has admitted. Gives None if it had to stop."""
    has_gpus = gpus.are_installed() and not gpus.are_hidden(os.environ)
    request = {"job": content, "folder": str(service_folder), "has_gpus": has_gpus or bool(content.get("ray_address"))}
    environment = {**os.environ, **gpus.showing([])}
    give_up_at = time.monotonic() + MAX_SECONDS + GRACE_SECONDS
    with tempfile.TemporaryDirectory(prefix="autotune-") as name:
        scratch = Path(name)
        (scratch / _REQUEST).write_text(json.dumps(request))
        command = processes.python_command(__name__, name)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True) as process:
            while process.poll() is None:
                is_late = time.monotonic() > give_up_at
                if is_late or must_stop():
                    processes.kill_tree(process.pid)
                    return Estimated(reason=f"The time was up. {_ADVICE_ON_TIME}") if is_late else None
                time.sleep(_POLL_SECONDS)
        if process.returncode:
            return Estimated(reason=f"Its process ended with status {process.returncode}. See the service's output.")
        return Estimated.model_validate_json((scratch / _REPLY).read_bytes())


def with_the_services_gpus(job: Job, service_folder: Path) -> Job:
    """Names the GPUs of the service's latest run. Asking the devices would take memory from a running trial."""
    paths = [path for pattern in _SETUPS for path in service_folder.glob(pattern)]
    latest_first = sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)
    setup = next(filter(None, (RunFolder(path.parent).stored_setup() for path in latest_first)), None)
    if not setup:
        raise BadInput("gpu: is missing, and no job has shown this service's GPUs yet. Name them, like 8xA100-80GB.")
    if setup.on_cpu:
        return job
    return job.model_copy(update={"gpu": setup.card, "gpus": job.gpus or setup.hardware.count})


def _estimate(request: Config) -> Estimated:
    from autotune.report.predictions import estimate_headline, estimate_sections
    from autotune.tuning.estimating import estimate_job

    # The job's own budget is that of its run.
    job = unpack_job(request["job"]).model_copy(update={"time": MAX_SECONDS, "trials": None, "ray_address": None})
    if request["has_gpus"] and not job.gpu:
        job = with_the_services_gpus(job, Path(request["folder"]))
    found = estimate_job(job)
    answer = Answer(headline=estimate_headline(found), sections=shown_sections(estimate_sections(found)))
    return Estimated(answer=answer, fits=found.fits)


def _main() -> None:
    processes.die_with_parent(signal.SIGKILL)
    os.nice(_LOWEST_PRIORITY)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    scratch = Path(sys.argv[1])
    try:
        estimated = _estimate(json.loads((scratch / _REQUEST).read_bytes()))
    except RunFailed as error:
        estimated = Estimated(reason=f"{error} {_ADVICE_ON_TIME}")
    except (BadInput, OSError) as error:
        estimated = Estimated(reason=explain(error))
    write_json(scratch / _REPLY, estimated)


if __name__ == "__main__":
    _main()
