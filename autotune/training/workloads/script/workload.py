"""The user's own script as a trial's workload."""

from typing import NoReturn

from autotune.spec.trial import Trial
from autotune.spec.workload import Script
from autotune.training.devices.device import Device
from autotune.training.observer import Observer
from autotune.training.workloads.script.binding import TrialBinding
from autotune.training.workloads.script.frameworks import Frameworks
from autotune.training.workloads.script.loaded_batches import LoadedBatches
from autotune.training.workloads.script.loaders import SharedLoaders
from autotune.training.workloads.script.measurer import Measurer
from autotune.training.workloads.script.run import ScriptRun
from autotune.training.workloads.workload import ExitRank, Workload


class ScriptWorkload(Workload):
    """Trains in the script's own loop, with the candidate in the place of its config."""

    def __init__(self, trial: Trial, script: Script, device: Device, exit_rank: ExitRank) -> None:
        self._trial = trial
        self._script = script
        self._device = device
        self._exit_rank = exit_rank

    def train(self, observer: Observer) -> NoReturn:
        frameworks = Frameworks(self._trial.device, TrialBinding(self._trial))
        if self._script.survey.needs_shared_batches(self._trial.knobs):
            SharedLoaders(self._script.survey.framework, self._trial.dims.replica)
        measurer = Measurer(self._trial, self._script.survey, frameworks, self._device, observer, self._exit_rank)
        if self._script.stretches_batches:
            LoadedBatches(measurer.change_batch)
        ScriptRun(self._script.launch, frameworks, measurer).run()
