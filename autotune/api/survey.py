"""Starts the user's script once as it stands, before any trial."""

from collections.abc import Callable
from pathlib import Path

from autotune.launch.pool import Pool
from autotune.launch.workers import Workers
from autotune.spec.errors import RunFailed
from autotune.spec.facts import Hardware
from autotune.spec.inputs import Inputs
from autotune.spec.record import Record
from autotune.spec.script_files import settings_in_scripts
from autotune.spec.script_job import fallback_config
from autotune.spec.trial import Trial
from autotune.spec.workload import Launch, Script, Survey

WARNING = (
    "Your script is started once to see what it does, and again in every trial. The saves of DeepSpeed, the Trainer "
    "and Accelerate, and the known trackers, are off. Whatever else it writes, it writes in every trial."
)
_PATIENCE = 3600.0  # a first start may download and tokenize
_POLL_SECONDS = 0.2


def survey_script(
    pool: Pool,
    workers: Workers,
    inputs: Inputs,
    launch: Launch,
    hardware: Hardware,
    gpus: int,
    logs: Path,
    check: Callable[[], None],
) -> Script:
    trial = Trial(
        model={},
        seq_len=0,
        precision="fp32",
        device=hardware.device,
        gpus=gpus,
        memory_bytes=None,
        host_memory_bytes=None,
        seed=inputs.job.seed,
        knobs={},
        ds_config=fallback_config(inputs),
        purpose="survey",
        script=Script(launch=launch),
    )
    logs.mkdir(exist_ok=True)
    first = record = _run(pool, trial, logs, inputs.job.trial_timeout, check)
    if first.out_of_memory and "survey" in first.live:  # which is what the user came for, but it cut the survey short
        lean = trial.model_copy(update={"script": Script(launch=launch, is_lean=True)})
        second = _run(pool, lean, logs, inputs.job.trial_timeout, check)
        record = second if (second.live.get("survey") or {}).get("longest") else first
    if "survey" in record.live and (record.status == "ok" or first.out_of_memory):
        seen = record.live["survey"]
        if seen["model"] and not workers.start("autotune.training.probe:can_rebuild", seen).answer(check):
            seen["model"] = {}
        return Script(launch=launch, survey=Survey(**seen), settings=settings_in_scripts(inputs.job.command or []))
    log = logs / Path(record.log or "rank0.log").name
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    complaint = next((f" ({line.strip()})" for line in reversed(lines) if ": error: " in line), "")
    raise RunFailed(f"The script does not train as it stands: {record.reason}{complaint}. See {log}")


def _run(pool: Pool, trial: Trial, logs: Path, patience: float | None, check: Callable[[], None]) -> Record:
    pool.start(0, trial, logs, patience or _PATIENCE)
    while not (record := pool.wait(_POLL_SECONDS)):
        check()
    return record
