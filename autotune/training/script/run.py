"""Runs the script in this process, with a surveyor or a measurer on its engine."""

import contextlib
import functools
import inspect
import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch.distributed as dist
from deepspeed import load_ds_config

from autotune.spec.data import Config
from autotune.spec.trial import OFF_IN_TRIALS, Trial
from autotune.spec.workload import Launch, Script
from autotune.training.device import Device
from autotune.training.observer import Observer
from autotune.training.script import side_effects
from autotune.training.script.frameworks import Frameworks
from autotune.training.script.measurer import Measurer
from autotune.training.script.patching import wrap
from autotune.training.script.surveyor import Surveyor

End = Callable[[Config, Exception | None], NoReturn]  # takes fields of a `RankReport`


class ScriptEnded(RuntimeError):
    pass


class ScriptRun:
    """The process ends inside the script's loop, so that what follows the loop, such as a save, never runs."""

    def __init__(self, trial: Trial, script: Script, device: Device, observer: Observer, end: End) -> None:
        self._script, self._observer, self._end, self._trial = script, observer, end, trial
        # One for all ranks, as the output folder that it stands in for is.
        self._scratch = Path(os.environ.get("AUTOTUNE_SCRATCH") or tempfile.mkdtemp(), "output")
        self._scratch.mkdir(exist_ok=True)
        self._frameworks = frameworks = Frameworks(trial, self._scratch)
        self._device, self._has_engine = device, False
        self._watcher = (
            Measurer(trial, script.survey, frameworks, device, observer, self._finish)
            if script.survey
            else Surveyor(frameworks, device, self._finish, script.is_lean)
        )

    def run(self) -> NoReturn:
        os.environ.update(self._script.launch.environment)  # first, so that it cannot switch a tracker on again
        side_effects.switch_off_saves()
        side_effects.switch_off_trackers(self._scratch)
        wrap("deepspeed", "initialize", self._initialize)
        # The ranks have already met. A script may ask for that again.
        wrap("torch.distributed", "init_process_group", lambda init, _, a, k: dist.is_initialized() or init(*a, **k))
        try:
            _execute(self._script.launch, self._scratch)
        except SystemExit as stop:
            if stop.code:
                self._finish(ScriptEnded(f"the script exited with {stop.code!r}"))
        except Exception as error:
            self._finish(error)
        self._finish(self._why_too_early())

    def _why_too_early(self) -> ScriptEnded | None:
        needed = self._trial.length.warm_up + 1
        if not self._has_engine:
            return ScriptEnded("the script ended without starting a DeepSpeed engine")
        if self._script.survey and self._observer.applied < needed:
            return ScriptEnded(f"the script ended after {self._observer.applied} updates, and a trial needs {needed}")
        return None

    def _initialize(self, initialize: Any, _: object, args: tuple[Any, ...], kwargs: Config) -> Any:
        given = inspect.signature(initialize).bind(*args, **kwargs)
        arguments = given.arguments
        config, options = self._config_of(arguments), arguments.get("args")
        has_optimizer = any(arguments.get(name) is not None for name in ("optimizer", "model_parameters"))
        trains = has_optimizer or (self._frameworks.framework == "deepspeed" and config.get("optimizer"))
        if self._has_engine or not trains:  # such as a reference model, or a teacher
            return initialize(*args, **kwargs)
        if type(arguments["model"]).__name__ == "PipelineModule":
            self._finish(ScriptEnded("pipeline parallelism cannot be tuned"))
        config, self._has_engine = self._watcher.engine_config(config, arguments), True
        arguments["config"] = {key: value for key, value in config.items() if key not in OFF_IN_TRIALS}
        # DeepSpeed refuses a config beside one in its `args`, to which it also writes the local rank.
        has_own = hasattr(options, "deepspeed_config")
        with mock.patch.object(options, "deepspeed_config", None) if has_own else contextlib.nullcontext():
            engine, *others = self._guarded(initialize)(*given.args, **given.kwargs)
        self._watcher.attach(engine)
        for name in ("forward", "backward", "step"):
            setattr(engine, name, self._guarded(getattr(engine, name)))
        return (engine, *others)

    def _config_of(self, arguments: Config) -> Config:
        """From wherever the script put it."""
        sources = [arguments.get(name) for name in ("config", "config_params")]
        sources.append(getattr(arguments.get("args"), "deepspeed_config", None))
        config = next(filter(None, sources), None) or self._frameworks.config()
        return config if isinstance(config, dict) else dict(load_ds_config(config))

    def _guarded(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """The script must not catch an out-of-memory error and go on."""

        @functools.wraps(call)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                self._finish(error)

        return guarded

    def _finish(self, error: Exception | None = None) -> NoReturn:
        found: Config = {}
        try:
            if self._trial.device == "cpu":
                self._device.end_warm_up()  # the meter would refuse even the smallest tensor that a report needs
            found = self._watcher.report()
        except Exception as problem:  # it must not reach the script, which might go on
            error = error or problem
        self._end(found, error)


def _execute(launch: Launch, scratch: Path) -> None:
    os.chdir(launch.folder)
    for name, value in (("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")):  # read by scripts, and never used
        os.environ.setdefault(name, value)
    local_rank = [f"--local_rank={os.environ['LOCAL_RANK']}"] * launch.passes_local_rank
    sys.argv = [launch.target, *local_rank, *side_effects.with_scratch_folders(launch.arguments, scratch)]
    sys.path[:0] = [
        launch.folder if launch.is_module else str(Path(launch.target).absolute().parent),
        *filter(None, launch.environment.get("PYTHONPATH", "").split(os.pathsep)),
    ]
    sys.path.append(launch.folder)  # as the launchers of DeepSpeed and Accelerate do
    if launch.is_module:
        runpy.run_module(launch.target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(launch.target, run_name="__main__")
