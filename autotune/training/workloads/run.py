"""Runs one rank of any workload, on a real device or on a dry run's."""

from collections.abc import Sequence

from autotune.spec.trial import Trial
from autotune.training.devices.device import Device
from autotune.training.hooks import Hooks
from autotune.training.observer import Observation, Observer
from autotune.training.workloads.factory import FactoryWorkload
from autotune.training.workloads.script.workload import ScriptWorkload
from autotune.training.workloads.workload import ExitRank, Workload


def run_rank(
    trial: Trial, device: Device, hooks: Sequence[Hooks] = (), exit_rank: ExitRank | None = None
) -> Observation:
    """Trains the trial's workload under an observer, and gives what was seen, with the error if there was one.

    A script is never returned from, because its own code would go on running. So it needs `exit_rank`, which
    gets its observation.
    """
    observer = Observer(device, trial.length, hooks, trial.micro_steps_left_out)
    try:
        workload = _workload_of(trial, device, exit_rank)
        workload.train(observer)
    except Exception as error:
        return observer.conclude(error)
    return observer.conclude()


def _workload_of(trial: Trial, device: Device, exit_rank: ExitRank | None) -> Workload:
    if trial.script:
        assert exit_rank, "a script can only run in a real rank"
        return ScriptWorkload(trial, trial.script, device, exit_rank)
    if trial.factory:
        return FactoryWorkload(trial, trial.factory, device)
    # Only now, because it imports transformers, which a script must be the first to do.
    from autotune.training.workloads.hugging_face import HuggingFaceWorkload
    from autotune.training.workloads.preference import PreferenceWorkload
    from autotune.training.workloads.replay import ReplayWorkload

    if trial.replay:
        return ReplayWorkload(trial, trial.replay, device)
    if trial.task and trial.task.objective == "dpo":
        return PreferenceWorkload(trial, device)
    return HuggingFaceWorkload(trial, device)
