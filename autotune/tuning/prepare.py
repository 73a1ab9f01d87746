"""What comes before a run's first trial: devices, a look at the workload, DeepSpeed's ops and the GPUs' rates."""

import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.command.script_job import surveyed
from autotune.inputs.command.words import words_to_store
from autotune.inputs.inputs import Inputs
from autotune.knobs.space import Space
from autotune.launch.estimator import Estimator
from autotune.launch.pool import Pool
from autotune.report.progress import Progress
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.machine_warnings import machine_warnings
from autotune.spec.setup import Setup
from autotune.spec.units import counted
from autotune.spec.workload import Command, Launch, Origin
from autotune.store.run_folder import RunFolder
from autotune.tuning import measuring, survey
from autotune.tuning.building import Builds
from autotune.tuning.dry_route import with_dry_route
from autotune.tuning.earlier_workload import with_note_on_workload
from autotune.tuning.local import in_environment, probe, read_launch
from autotune.tuning.stored_run import save_space, stored_space
from autotune.tuning.training_place import TrainingPlace

_MAX_SLOTS = 16  # trials that start together cannot learn from one another
_DECIDE_THE_SPEED = ("device", "deepspeed", "torch", "transformers")


@dataclass(frozen=True)
class Preparation:
    """Takes a run's devices, and gives the space that it searches."""

    pool: Pool
    estimator: Estimator  # on the workers of the training environment
    folder: RunFolder
    progress: Progress
    check: Callable[[], None]  # is called while waiting, and raises if the run must stop

    def begin(self, inputs: Inputs, place: TrainingPlace, cpu_ranks: int, is_rejoining: bool) -> tuple[Inputs, Space]:
        """Prepares a new run. Gives the inputs as a script's survey has filled them in, and the space."""
        if place.command:
            inputs = in_environment(inputs, self.estimator.workers, place.python, self.check)
            inputs, facts, hardware, ranks = self._survey_script(inputs, place.command, cpu_ranks, is_rejoining)
        else:
            ranks = self._connect(inputs.job.gpus, cpu_ranks, is_rejoining)
            inputs.check_batch(ranks)
            inputs, facts, hardware = self._probe_while_reserving(inputs, place)

        def space_of(tried: Inputs) -> Space:
            return tried.space(tried.setup(facts, hardware, ranks, hardware.count))

        space = space_of(inputs)
        _check_installed(space)
        builds = Builds(self.pool, self.progress.say, self.check)
        builds.begin(space)
        if inputs.script:
            inputs = with_dry_route(inputs, space_of, self.estimator)
            space = space_of(inputs)
        broken_ops = builds.finish(space, self.estimator)
        if broken_ops:
            hardware = hardware.model_copy(update={"broken_ops": broken_ops})
            space = space_of(inputs)
        if hardware.device in measuring.MEASURED_DEVICES:
            self.progress.say("Measuring the GPUs' matrix products, collectives and copies from the host.")
            logs = self.folder.log("rates")
            space = inputs.space(measuring.with_measured_rates(space.setup, inputs.job, self.pool, logs, self.check))
        save_space(self.folder, space)
        return inputs, space

    def resume(self, inputs: Inputs, stored: Setup, is_rejoining: bool) -> Space:
        """Prepares a run that has trials already. It keeps its stored setup and its stored space."""
        ranks = stored.dims.ranks
        launch = stored.script.launch if stored.script else None
        if launch:
            self._choose_gpus(inputs, launch)
        self._connect(ranks, ranks, is_rejoining)
        self._check_same_machine(stored.hardware, self._reserve(inputs, launch, self.check))
        stored = with_note_on_workload(stored, inputs, self.estimator)
        space = stored_space(self.folder, stored) or inputs.space(stored)
        _check_installed(space)
        save_space(self.folder, space)  # a run that was made on a service comes home without one
        return space

    def _probe_while_reserving(self, inputs: Inputs, place: TrainingPlace) -> tuple[Inputs, ModelFacts, Hardware]:
        """Both wait for a fork server to import torch, so they go on side by side."""

        def probed() -> tuple[Inputs, ModelFacts]:
            found = in_environment(inputs, self.estimator.workers, place.python, self.check)
            return found, probe(self.estimator.workers, found, self.check)

        def check_both() -> None:
            self.check()
            if probing.done():
                probing.result()

        with ThreadPoolExecutor(1) as beside:
            probing = beside.submit(probed)
            try:
                hardware = self._reserve(inputs, None, check_both)
            finally:
                found, facts = probing.result()  # a fault of the job says more than the devices' failure
        return found, facts, hardware

    def _reserve(self, inputs: Inputs, script: Launch | None, check: Callable[[], None]) -> Hardware:
        hardware = self.pool.reserve(min(_MAX_SLOTS, inputs.job.trials or _MAX_SLOTS), check, script)
        for warning in machine_warnings(hardware):
            self.progress.say(warning)
        return hardware

    def _connect(self, gpus: int | None, cpu_ranks: int, is_rejoining: bool) -> int:
        if self.pool.note:
            self.progress.say(self.pool.note)
        return self.pool.connect(gpus, cpu_ranks, self.check, waits_for_nodes=is_rejoining)

    def _survey_script(
        self, inputs: Inputs, command: Command, cpu_ranks: int, is_rejoining: bool
    ) -> tuple[Inputs, ModelFacts, Hardware, int]:
        job = inputs.job
        if command.caught_words:
            self.progress.say(f"It came to: {shlex.join(command.caught_words)}")
        launch = read_launch(self.estimator.workers, command, self.check)
        self._choose_gpus(inputs, launch)
        if launch.gpus and job.gpus and launch.gpus != job.gpus:
            ours = counted(job.gpus, "rank")
            self.progress.say(f"Trials have {ours}, as --gpus says, where the command has {launch.gpus}.")
        ranks = self._connect(job.gpus or launch.gpus, cpu_ranks, is_rejoining)
        hardware = self._reserve(inputs, launch, self.check)
        self.progress.say(survey.WARNING)
        logs = self.folder.log("survey")
        script = survey.survey_script(
            self.pool, self.estimator.workers, inputs, launch, hardware, ranks, logs, self.check
        )
        origin = Origin(
            words=words_to_store(job.command or []),
            folder=str(Path.cwd()),
            caught_words=command.caught_words,
            line=command.line,
        )
        script = script.model_copy(update={"origin": origin})
        if inputs.capabilities.cannot_dry_run(hardware.device):
            reason = f"its {inputs.capabilities.library('torch')} cannot dry-run a GPU"
            script = script.model_copy(update={"why_not_dry": reason})
        return surveyed(inputs, script, hardware.device == "cpu"), script.survey.facts, hardware, ranks

    def _choose_gpus(self, inputs: Inputs, launch: Launch) -> None:
        """On a shared machine, the GPUs that the command does not name are someone else's."""
        if launch.visible_gpus is None:
            return
        if inputs.job.ray_address:
            self.progress.say(f"The cluster chooses the GPUs, where the command names {launch.visible_gpus}.")
        else:
            self.pool.choose_gpus(launch.visible_gpus)

    def _check_same_machine(self, before: Hardware, now: Hardware) -> None:
        old = {"device": before.name} | before.versions
        new = {"device": now.name} | now.versions
        for name in _DECIDE_THE_SPEED:
            if old.get(name) != new.get(name):
                raise BadInput(
                    f"out: the trials in {self.folder.path} ran with {name} {old.get(name)}, "
                    f"and this is {new.get(name)}. Their speeds cannot be compared. Give another --out."
                )


def _check_installed(space: Space) -> None:
    missing = space.why_not_installed()
    if missing:
        raise BadInput(f"{missing}.")
