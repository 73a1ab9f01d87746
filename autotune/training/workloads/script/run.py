"""Runs the user's script in this process, and hands its engine to a watcher."""

import abc
import contextlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.allocator import ALLOCATOR_VARIABLE
from autotune.spec.data import Config
from autotune.spec.trial import OFF_IN_TRIALS
from autotune.spec.workload import Launch
from autotune.training.compat.deepspeed_api import load_config
from autotune.training.compat.patching import replaced, wrap
from autotune.training.hooks import Hooks
from autotune.training.workloads.script import side_effects
from autotune.training.workloads.script.frameworks import Frameworks
from autotune.training.workloads.script.process_group import ProcessGroup, refuse_launchers
from autotune.worker import boot


class ScriptEnded(RuntimeError):
    """The script did not train as far as it had to, although it raised no error."""


class ScriptWatcher(Hooks, abc.ABC):
    """Decides what a script's engine is started with, watches it train, and ends the process.

    The process ends inside the script's loop, so that what follows the loop, such as a save, never runs.
    """

    @abc.abstractmethod
    def engine_config(self, config: Config, arguments: Config) -> Config:
        """Gives the config to start the engine with, from the script's own and its arguments to `initialize`."""

    @abc.abstractmethod
    def watch(self, engine: DeepSpeedEngine) -> None:
        """Attaches itself to the engine that has just started."""

    @abc.abstractmethod
    def finish(self, error: Exception | None = None) -> NoReturn:
        """Delivers what it has seen, and ends the process."""

    def why_too_early(self) -> str | None:
        """Says why it is not enough if the script ends by itself now. None means that it is."""
        return None

    def on_error(self, error: Exception) -> None:
        self.finish(error)  # the script must not catch an out-of-memory error and go on


class ScriptRun:
    """One rank of the user's script, with its saves and trackers off and its call of `deepspeed.initialize` taken."""

    def __init__(self, launch: Launch, frameworks: Frameworks, watcher: ScriptWatcher) -> None:
        self._launch = launch
        self._frameworks = frameworks
        self.watcher = watcher
        self._has_engine = False

    def run(self) -> NoReturn:
        """Runs the script until the watcher ends the process."""
        self.prepare()
        self.execute()

    def prepare(self) -> None:
        """Sets the script's variables, and patches the libraries."""
        of_the_candidate = {name: value for name, value in os.environ.items() if name == ALLOCATOR_VARIABLE}
        os.environ.update(self._launch.environment | of_the_candidate)  # first, so that no tracker comes on again
        boot.find_own_programs()  # also where the command has a PATH of its own
        side_effects.switch_off_saves()
        side_effects.switch_off_trackers(self._frameworks.scratch)
        wrap("deepspeed", "initialize", self._initialize)
        ProcessGroup()
        refuse_launchers(self._started_a_launcher)

    def execute(self) -> NoReturn:
        """Runs the script in a process that has been prepared."""
        try:
            _execute(self._launch, self._frameworks.scratch)
        except Exception as error:
            self.watcher.finish(error)
        if not self._has_engine:
            self.watcher.finish(ScriptEnded("the script ended without starting a DeepSpeed engine"))
        reason = self.watcher.why_too_early()
        self.watcher.finish(ScriptEnded(reason) if reason else None)

    def _started_a_launcher(self, name: str) -> NoReturn:
        advice = "Give the command as a line for a shell, so that its launch is caught: -- bash -c 'python ...'"
        self.watcher.finish(ScriptEnded(f"the script starts {name} itself. {advice}"))

    def _initialize(self, initialize: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: Config) -> Any:
        given = inspect.signature(initialize).bind(*args, **kwargs)
        arguments = given.arguments
        config = self._config_of(arguments)
        if self._has_engine or not self._trains(config, arguments):  # such as a reference model, or a teacher
            return initialize(*args, **kwargs)
        if type(arguments["model"]).__name__ == "PipelineModule":
            self.watcher.finish(ScriptEnded("pipeline parallelism cannot be tuned"))
        config = self.watcher.engine_config(config, arguments)
        self._has_engine = True
        arguments["config"] = {key: value for key, value in config.items() if key not in OFF_IN_TRIALS}
        try:
            with _without_its_config(arguments.get("args")):
                engine, *others = initialize(*given.args, **given.kwargs)
        except Exception as error:
            self.watcher.finish(error)
        self.watcher.watch(engine)
        return (engine, *others)

    def _config_of(self, arguments: Config) -> Config:
        """Gives the config from wherever the script put it."""
        config = (
            arguments.get("config")
            or arguments.get("config_params")
            or getattr(arguments.get("args"), "deepspeed_config", None)
            or self._frameworks.binding.config()
        )
        return config if isinstance(config, dict) else load_config(config)

    def _trains(self, config: Config, arguments: Config) -> bool:
        if arguments.get("optimizer") is not None or arguments.get("model_parameters") is not None:
            return True
        return self._frameworks.framework == "deepspeed" and bool(config.get("optimizer"))


def _without_its_config(options: object) -> contextlib.AbstractContextManager[None]:
    """DeepSpeed refuses a config beside one in its `args`. It writes the local rank there, so a copy will not do."""
    if hasattr(options, "deepspeed_config"):
        return replaced(options, "deepspeed_config", None)
    return contextlib.nullcontext()


def _execute(launch: Launch, scratch: Path) -> None:
    """Runs the script as its launcher would."""
    os.chdir(launch.folder)
    # Scripts read these two, and nothing uses them.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    sys.argv = [launch.target]
    if launch.passes_local_rank:
        sys.argv.append(f"--local_rank={os.environ['LOCAL_RANK']}")
    sys.argv += side_effects.with_scratch_folders(launch.arguments, scratch)
    _extend_import_path(launch)
    boot.give_up_our_name()
    # Forked ranks would otherwise all draw the same numbers, in a script that sets no seed.
    torch.default_generator.seed()
    numpy.random.seed()
    try:
        if launch.is_module:
            runpy.run_module(launch.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(launch.target, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ScriptEnded(f"the script exited with {stop.code!r}") from None


def _extend_import_path(launch: Launch) -> None:
    home = launch.folder if launch.is_module else str(Path(launch.target).absolute().parent)
    given = [path for path in launch.environment.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:0] = [home, *given]
    sys.path.append(launch.folder)  # as the launchers of DeepSpeed and Accelerate do
