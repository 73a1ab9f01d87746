"""Stops a process that would train, or start ranks, without the program of a launcher. Those are seen from outside."""

import atexit
import dataclasses
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from autotune.spec.catch import FOLDER_VARIABLE, CatchFiles, Caught
from autotune.training.compat.patching import replace, wrap

Args = tuple[Any, ...]

# A process that only prepares data calls none of these. Reading the arguments is no sign: `trl` does so, and launches.
_SIGNS_OF_TRAINING = (
    ("deepspeed", "initialize"),
    ("deepspeed", "init_distributed"),
    ("deepspeed.runtime.zero.partition_parameters", "Init.__init__"),
    ("transformers.trainer", "Trainer.__init__"),
    ("accelerate.accelerator", "Accelerator.prepare_optimizer"),
)


def install() -> None:
    """Hooks this process, if it is part of a command that is being caught."""
    if FOLDER_VARIABLE in os.environ:
        Hook(CatchFiles(os.environ[FOLDER_VARIABLE])).install()


class Hook:
    """Reports this process to the watcher when it comes to train, and then waits to be killed."""

    def __init__(self, files: CatchFiles) -> None:
        self._files = files
        self._exit_status: object = None
        self._has_deepspeed_arguments = False
        # As it was started. What it changes later, it will change again in every trial.
        self._start = Caught(
            words=[sys.executable, *sys.orig_argv[1:]],
            folder=str(Path.cwd()),
            environment=dict(os.environ),
            pid=os.getpid(),
            ranks=int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ else 1,
        )

    def install(self) -> None:
        """Wraps each function once its module is imported."""
        for module, name in _SIGNS_OF_TRAINING:
            wrap(module, name, lambda *_: self._stop(self._start))
        wrap("torch.distributed.launcher.api", "launch_agent", self._launch_agent)
        wrap("transformers.training_args", "TrainingArguments.__post_init__", self._training_arguments)
        self._exit = replace(sys, "exit", self._note_exit)
        atexit.register(self._stop_if_failed)
        self._files.hooked(os.getpid()).touch()

    def _launch_agent(self, launch: Callable[..., Any], _: object, args: Args, kwargs: dict[str, Any]) -> NoReturn:
        """This is torchrun as a library, which `trl` calls through Accelerate."""
        config, program, arguments, *_others = inspect.signature(launch).bind(*args, **kwargs).args
        if not isinstance(program, str):  # a function, which only this very process can run
            self._stop(self._start)
        ranks = config.nproc_per_node * config.max_nodes
        self._stop(Caught([program, *arguments], str(Path.cwd()), dict(os.environ), os.getpid(), ranks))

    def _training_arguments(self, finish: Callable[..., Any], options: Any, args: Args, kwargs: dict[str, Any]) -> None:
        if not sys.modules["torch"].cuda.device_count():
            options.use_cpu = True  # as in a trial on CPU ranks; the Trainer would refuse bf16
        finish(*args, **kwargs)
        self._has_deepspeed_arguments |= bool(options.deepspeed)

    def _note_exit(self, status: Any = None) -> None:
        self._exit_status = status
        self._exit(status)

    def _stop_if_failed(self) -> None:
        """This may have been the training, and the command must not go on to the lines that follow it."""
        has_failed = self._exit_status or hasattr(sys, "last_value")
        might_have_trained = "transformers" in sys.modules or "deepspeed" in sys.modules
        if has_failed and might_have_trained and os.getpid() == self._start.pid:
            # A training that failed for want of a launcher, or of memory, may well run in a trial.
            self._stop(dataclasses.replace(self._start, has_failed=not self._has_deepspeed_arguments))

    def _stop(self, caught: Caught) -> NoReturn:
        unfinished = self._files.folder / f"{os.getpid()}.unfinished"
        unfinished.write_text(json.dumps(dataclasses.asdict(caught)))
        unfinished.replace(self._files.caught)
        while True:
            signal.pause()
