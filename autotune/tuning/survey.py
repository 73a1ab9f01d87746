"""Starts the user's script once as it stands, before any trial."""

from collections.abc import Callable
from pathlib import Path

from autotune.inputs.command.script_files import files_of_launch, settings_in_scripts
from autotune.inputs.command.script_job import fallback_config
from autotune.inputs.inputs import Inputs
from autotune.launch.estimator import Estimator
from autotune.launch.pool import Pool
from autotune.launch.workers import Workers
from autotune.spec.errors import RunFailed
from autotune.spec.facts import Hardware
from autotune.spec.rank_files import RankFiles
from autotune.spec.survey import SurveyReply, SurveyRequest
from autotune.spec.workload import Launch, Script, Survey
from autotune.worker import calls

WARNING = (
    "Your script is started once to see what it does, once for the dry runs, and again in every trial. The saves of "
    "DeepSpeed, the Trainer and Accelerate, and the known trackers, are off. "
    "Whatever else it writes, it writes in every trial."
)
DRY_WARNING = (
    "Your script is started once, without weights, and each dry run is a fork of it. The saves of DeepSpeed, the "
    "Trainer, Accelerate and torch, and the known trackers, are off. Whatever else it writes, it writes."
)
_OTHER_ROUTES = "If it needs real weights or a GPU, use `run` where it trains, or give --model in its place."
_PATIENCE_SECONDS = 3600.0  # a first start may download and tokenize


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
    """Gives the script with what it was seen to do, or raises `RunFailed` if it does not train."""
    request = SurveyRequest(launch=launch, device=hardware.device, gpus=gpus, fallback_config=fallback_config(inputs))
    patience = inputs.job.trial_timeout or _PATIENCE_SECONDS
    logs.mkdir(exist_ok=True)
    reply = pool.survey(request, logs, patience, check)
    survey = reply.survey
    # A script that runs out of memory is no failure: that is what the user came for.
    if not survey or not (reply.status == "ok" or reply.out_of_memory):
        raise _does_not_train(reply, logs)

    is_lean = False
    if reply.out_of_memory:  # which cut the survey short
        lean_survey = pool.survey(request.model_copy(update={"is_lean": True}), logs, patience, check).survey
        if lean_survey and lean_survey.longest:
            survey = lean_survey
            is_lean = True
    return _script_of(survey, launch, inputs, workers, check).model_copy(update={"is_lean": is_lean})


def survey_without_data(
    estimator: Estimator, inputs: Inputs, launch: Launch, hardware: Hardware, gpus: int, check: Callable[[], None]
) -> Script:
    """Gives the script with what it did on the dry device, or raises `RunFailed` if it never came to a batch."""
    started = estimator.script(launch, hardware, gpus, fallback_config(inputs))
    news = started.survey(check)
    if not news.survey or (news.error and not news.survey.batch):
        raise RunFailed(
            f"The script does not get as far as its first batch in a dry run: {news.error}"
            f"{_argparse_complaint(started.log)}. {_OTHER_ROUTES}"
        )
    return _script_of(news.survey, launch, inputs, estimator.workers, check).model_copy(
        update={"why_not_dry": news.error}
    )


def _script_of(survey: Survey, launch: Launch, inputs: Inputs, workers: Workers, check: Callable[[], None]) -> Script:
    if survey.model and not workers.start(calls.CAN_REBUILD, survey).answer(check):
        survey = survey.model_copy(update={"model": {}})
    # A trial's rank starts CUDA and NCCL before the script could set their variables.
    launch = launch.model_copy(update={"environment": launch.environment | survey.variables})
    settings = settings_in_scripts(inputs.job.command or []) | files_of_launch(launch, has_recipe=bool(survey.recipe))
    return Script(launch=launch, survey=survey, settings=settings)


def _does_not_train(reply: SurveyReply, logs: Path) -> RunFailed:
    log = RankFiles(logs).log(reply.failed_rank or 0)
    return RunFailed(f"The script does not train as it stands: {reply.reason}{_argparse_complaint(log)}. See {log}")


def _argparse_complaint(log: Path) -> str:
    """argparse prints what is wrong with the command, and its exit status says nothing of that."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    for line in reversed(lines):
        if ": error: " in line:
            return f" ({line.strip()})"
    return ""
