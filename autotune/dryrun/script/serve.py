"""Starts the user's script once, and forks its survey and its dry runs from it.

The script waits twice. It first does where it would bind a config or build a model, which is before anything depends
on the candidate. A fork from there waits again where it would start to train, with its model built and its data
prepared, and serves all candidates that load the model in the same way.
"""

import gc
import os
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.dryrun.device import DryDevice
from autotune.dryrun.rank import DryWatch, start_dry_rank
from autotune.dryrun.script.data import RealData
from autotune.dryrun.script.forks import Fork, wait_for_orders
from autotune.dryrun.script.frameworks import DryFrameworks
from autotune.dryrun.script.gpu import pretend_gpu
from autotune.dryrun.script.watchers import DrySurveyor, ScriptSteps, ShortEvaluations
from autotune.dryrun.script.weights import Weights
from autotune.dryrun.steps import Steps
from autotune.spec.data import Config
from autotune.spec.dry_script import FIRST_STOP, ScriptNews, ScriptStart
from autotune.spec.survey import SurveyRequest
from autotune.training.compat.patching import switch_off, wrap
from autotune.training.devices.device import Device
from autotune.training.observer import Observation, Observer
from autotune.training.workloads.script.binding import Binding, TrialBinding
from autotune.training.workloads.script.frameworks import Args, Original
from autotune.training.workloads.script.loaded_batches import Fetch, LoadedBatches
from autotune.training.workloads.script.loaders import SharedLoaders
from autotune.training.workloads.script.measurer import Measurer
from autotune.training.workloads.script.run import ScriptRun
from autotune.training.workloads.script.side_effects import SCRATCH_VARIABLE
from autotune.worker import calls

_NEED_A_CANDIDATE = (
    ("transformers.training_args", "TrainingArguments.__post_init__"),
    ("transformers.integrations.deepspeed", "HfDeepSpeedConfig.__init__"),
    ("transformers.modeling_utils", "PreTrainedModel.from_pretrained"),
    ("transformers.modeling_utils", "PreTrainedModel.__init__"),
    ("accelerate.utils.dataclasses", "DeepSpeedPlugin.__post_init__"),
    ("accelerate.accelerator", "Accelerator.__init__"),
    ("accelerate.state", "PartialState.__init__"),
    ("axolotl.cli.config", "load_cfg"),
    ("deepspeed.runtime.zero.partition_parameters", "Init.__init__"),
    ("deepspeed", "init_distributed"),
    ("deepspeed.comm", "init_distributed"),
    ("torch.distributed", "init_process_group"),
    ("torch.nn", "Linear.__init__"),
    ("torch.nn", "Embedding.__init__"),
    ("torch.nn.modules.conv", "_ConvNd.__init__"),
)
_START_TO_TRAIN = (
    ("transformers.trainer", "Trainer.__init__"),
    ("accelerate.accelerator", "Accelerator.prepare"),
    ("deepspeed", "initialize"),
)


@calls.SERVE_SCRIPT.answered_by
def serve_script(start: ScriptStart) -> NoReturn:
    """Runs the script up to its first wait, where it stays until it is killed."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(start.gpus), LOCAL_WORLD_SIZE=str(start.gpus))
    os.environ[SCRATCH_VARIABLE] = start.folder
    DryScript(start).run()


class DryScript:
    """The script in this process, and in each of its forks."""

    def __init__(self, start: ScriptStart) -> None:
        self._start = start
        self._frameworks = DryFrameworks(Binding(start.fallback_config))
        survey = SurveyRequest(
            launch=start.launch, device=start.hardware.device, gpus=start.gpus, fallback_config=start.fallback_config
        )
        self._surveyor = DrySurveyor(survey, self._frameworks, Device(), self._answer)
        self._run = ScriptRun(start.launch, self._frameworks, self._surveyor)
        self._weights = Weights(lambda: self._dry_device().name)
        self._evaluations = ShortEvaluations()
        self._has_waited_again = False
        # In a fork:
        self._fork: Fork | None = None
        self._device: DryDevice
        self._data: RealData
        self._watch: DryWatch | None = None
        self._measurer: Measurer | None = None
        self._stretches_batches = False

    def run(self) -> NoReturn:
        """Runs the script. The wrappers that wait come last, so that they are the first to be called."""
        self._run.prepare()
        LoadedBatches(self._load_batch)
        _answer_for_other_ranks()
        if self._start.hardware.device == "cuda":
            pretend_gpu(self._start.hardware, self._start.gpus, self._dry_device)
        for module, name in _NEED_A_CANDIDATE:
            wrap(module, name, self._wait_first)
        for module, name in _START_TO_TRAIN:
            wrap(module, name, self._wait_again)
        gc.freeze()  # which leaves to `_count_earlier_tensors` only those of the script
        self._run.execute()

    def _wait_first(self, call: Original, _: object, args: Args, kwargs: Config) -> Any:
        self._become_a_fork()
        return call(*args, **kwargs)

    def _dry_device(self) -> DryDevice:
        self._become_a_fork()
        return self._device

    def _become_a_fork(self) -> None:
        """The first call waits for orders, and returns in a fork for each."""
        if self._fork:
            return
        self._fork = wait_for_orders(self._start.address(FIRST_STOP))
        try:
            self._begin(self._fork)
        except Exception as error:  # it must not reach the script, which might go on
            self._answer(Observation({}, error))

    def _begin(self, fork: Fork) -> None:
        request = fork.order.request
        # The script always takes itself for rank 0, which waits for no other to prepare the data.
        self._device = start_dry_rank(request.model_copy(update={"rank": 0}))
        self._data = RealData(self._device.mode, self._frameworks.scratch)
        self._device.mode.__enter__()
        if request.trial.device == "cpu":
            _count_earlier_tensors()
        script = request.trial.script
        if not script:
            self._surveyor.use(self._device, self._data, self._start.hardware, self._evaluations)
            return
        if request.miniature:
            self._weights.build_in_miniature(script.survey.model, request.trial.model)
        self._frameworks.binding = TrialBinding(request.trial)
        if script.survey.needs_shared_batches(request.trial.knobs):
            SharedLoaders(script.survey.framework, request.trial.dims.replica)

    def _wait_again(self, call: Original, _: object, args: Args, kwargs: Config) -> Any:
        self._become_a_fork()
        assert self._fork
        first_order = self._fork.order
        if first_order.later_stop and not self._has_waited_again:
            self._has_waited_again = True
            self._fork = self._fork.wait_again(self._start.address(first_order.later_stop))
            try:
                if self._fork.order is not first_order:
                    self._frameworks.rebind(TrialBinding(self._fork.order.request.trial))
                self._measure(self._fork)
            except Exception as error:
                self._answer(Observation({}, error))
        return call(*args, **kwargs)

    def _measure(self, fork: Fork) -> None:
        request, device = fork.order.request, self._device
        trial = request.trial
        assert trial.script
        if request.miniature and not self._weights.has_built_a_miniature:
            raise RuntimeError("the script does not load its model with from_pretrained, so it has no miniature")
        if request.rank:
            dist.destroy_process_group()
            dist.init_process_group("fake", rank=request.rank, world_size=trial.gpus, store=FakeStore())
        self._watch = DryWatch(request, device)
        (steps,) = [hook for hook in self._watch.hooks if isinstance(hook, Steps)]
        hooks = [*self._watch.hooks, ScriptSteps(self._frameworks, device, self._data, steps), self._evaluations]
        observer = Observer(device, trial.length, hooks, trial.micro_steps_left_out)
        self._measurer = Measurer(trial, trial.script.survey, self._frameworks, device, observer, self._answer)
        self._stretches_batches = trial.script.stretches_batches
        self._run.watcher = self._measurer

    def _load_batch(self, fetch: Fetch) -> Any:
        if not self._fork:
            return fetch()
        self._evaluations.end_if_enough()

        def fetch_for_real() -> Any:
            with self._data.loading():
                return fetch()

        if self._measurer and self._stretches_batches:
            return self._measurer.change_batch(fetch_for_real)
        return fetch_for_real()

    def _answer(self, observation: Observation) -> NoReturn:
        """Ends a fork. A script that fails before its first wait gives that failure to every order."""
        fork = self._fork or wait_for_orders(self._start.address(FIRST_STOP))
        survey = observation.findings.get("survey")
        try:
            if observation.error:
                raise observation.error
            if self._measurer and self._stretches_batches and not self._measurer.has_met_the_full_length:
                raise RuntimeError("the batches that were stretched did not reach the model")
            news = ScriptNews(survey=survey, rank=self._watch.reply(observation) if self._watch else None)
        except Exception as error:
            traceback.print_exception(error)
            news = ScriptNews(survey=survey, error=_describe(error, self._start.launch.folder))
        fork.answer(news)


def _answer_for_other_ranks() -> None:
    """Python objects travel as bytes, which no other rank is there to send."""

    def gather(_: Original, __: object, args: Args, kwargs: Config) -> None:
        gathered, own = [*args, *kwargs.values()][:2]
        gathered[:] = [own] * len(gathered)

    wrap("torch.distributed", "all_gather_object", gather)
    switch_off("torch.distributed", "broadcast_object_list")


def _count_earlier_tensors() -> None:
    """A CPU rank's memory includes the data that the script made before there was a device."""
    for tensor in gc.get_objects():
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            torch.ops.aten.lift_fresh(tensor)


def _describe(error: Exception, folder: str) -> str:
    """Says what went wrong, and at which line of the user's own files."""
    files = [frame for frame in traceback.extract_tb(error.__traceback__) if "-packages" not in frame.filename]
    own = [frame for frame in files if Path(frame.filename).absolute().is_relative_to(folder)]
    own = [frame for frame in own if Path(frame.filename).is_file() and "/autotune/" not in frame.filename]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}{place}"
