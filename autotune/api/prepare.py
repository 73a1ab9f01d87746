"""What comes before a run's first trial: devices, a look at the workload, and DeepSpeed's ops."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.api import survey
from autotune.api.local import probe
from autotune.launch.pool import Pool
from autotune.launch.workers import Workers
from autotune.report.progress import Progress
from autotune.spec.ds_config import build_config
from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware
from autotune.spec.inputs import Inputs
from autotune.spec.job import Job
from autotune.spec.optimizer_block import ADAM_BUILDERS, ops_needed
from autotune.spec.script_job import surveyed
from autotune.spec.setup import Setup
from autotune.spec.space import Space
from autotune.spec.workload import Launch
from autotune.store.run_folder import RunFolder

_MOST_SLOTS = 16


@dataclass(frozen=True)
class Preparation:
    pool: Pool
    workers: Workers
    folder: RunFolder
    progress: Progress
    check: Callable[[], None]

    def prepare(self, inputs: Inputs, stored: Setup | None, cpu_ranks: int, is_rejoining: bool) -> tuple[Inputs, Space]:
        """Gives the inputs as a script's survey has filled them in. `stored` is the setup of a run that resumes."""
        job, pool, check = inputs.job, self.pool, self.check
        launch = self._read_launch(job) if job.command and not stored else None
        wanted = stored.gpus if stored else job.gpus or (launch.gpus if launch else None)
        gpus = pool.connect(wanted, cpu_ranks, check, waits_for_nodes=is_rejoining)
        if not job.command:
            inputs.check_batch(gpus)
            facts = probe(self.workers, inputs, check)
        hardware = pool.reserve(min(_MOST_SLOTS, job.trials or _MOST_SLOTS), check)
        if launch:
            self.progress.say(survey.WARNING)
            logs = self.folder.log("survey")
            script = survey.survey_script(pool, self.workers, inputs, launch, hardware, gpus, logs, check)
            inputs = surveyed(inputs, script, hardware.device == "cpu")
        if inputs.survey:
            facts = inputs.survey.facts
        if stored:
            self._check_same_machine(stored.hardware, hardware)
        space = inputs.space(stored or inputs.setup(facts, hardware, gpus, hardware.count))
        if missing := space.why_not_installed():
            raise BadInput(f"optimizer: {missing}.")
        if not stored and (broken := self._unbuildable_ops(space)):
            hardware = hardware.model_copy(update={"broken_ops": broken})
            space = inputs.space(inputs.setup(facts, hardware, gpus, hardware.count))
        self.folder.save_space(space)
        return inputs, space

    def _read_launch(self, job: Job) -> Launch:
        worker = self.workers.start("autotune.training.script.launchers:read_launch", job.command, str(Path.cwd()))
        launch = Launch(**worker.answer(self.check))
        if launch.gpus and job.gpus and launch.gpus != job.gpus:
            self.progress.say(f"Trials have {job.gpus} ranks, as --gpus says, where the command has {launch.gpus}.")
        return launch

    def _unbuildable_ops(self, space: Space) -> list[str]:
        if needed := ops_to_build_first(space):
            self.progress.say("Building DeepSpeed's optimizers, which takes a few minutes the first time.")
        broken = [op for op in needed if not self.pool.build(op, self.check)]
        # What breaks one of the two Adams, such as the wrong nvcc, usually breaks the other.
        suspects = [op for op in ADAM_BUILDERS if op not in needed and set(broken) & set(ADAM_BUILDERS)]
        return broken + [op for op in suspects if not self.pool.build(op, self.check)]

    def _check_same_machine(self, before: Hardware, now: Hardware) -> None:
        then, today = ({"device": found.name} | found.versions for found in (before, now))
        for name in ("device", "deepspeed", "torch", "transformers"):
            if then[name] != today[name]:
                raise BadInput(
                    f"out: the trials in {self.folder.path} ran with {name} {then[name]}, and this is {today[name]}. "
                    "Their speeds cannot be compared. Give another --out."
                )


def ops_to_build_first(space: Space) -> list[str]:
    """Those for which the space must know now whether another optimizer has to stand in."""
    offloading = [] if space.setup.on_cpu else [space.nearest({"zero_stage": 3, "offload_optimizer": "cpu"})]
    needed = [
        op for knobs in (space.baseline, *offloading) for op in ops_needed(build_config(space.setup, knobs), knobs)
    ]
    return list(dict.fromkeys(needed))
