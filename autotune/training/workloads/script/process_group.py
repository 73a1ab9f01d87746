"""A script's own start of its ranks, which have already met by the time that it runs."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from autotune.spec.data import Config
from autotune.training.compat.patching import wrap

# The allocator, cuBLAS and the collectives read these as they start, which in a trial is before the script does.
_EARLY_VARIABLES = ("PYTORCH_", "NCCL_", "TORCH_NCCL_", "CUBLAS_", "CUDA_", "GLOO_")
_LAUNCHER = re.compile(
    r"(\S*sh -c )?(\w+=\S* )*(\S*python\S* (-\w+ )*)?(\S*/)?"  # a shell, variables, an interpreter and a folder
    r"(?P<name>torchrun|deepspeed|accelerate launch|torch\.distributed\.(run|launch)) "
)

Args = tuple[Any, ...]


def early_variables() -> dict[str, str]:
    """Gives those of the process's variables that act only if they are set before its first use of the device."""
    names = [name for name in os.environ if name.startswith(_EARLY_VARIABLES) and name != "CUDA_VISIBLE_DEVICES"]
    return {name: os.environ[name] for name in names}


class ProcessGroup:
    """Lets the script start the process group again, and takes from that call only its time-out."""

    def __init__(self) -> None:
        self._was_started = False
        wrap("torch.distributed", "init_process_group", self._init_process_group)
        wrap("deepspeed", "init_distributed", self._start_with_timeout)
        wrap("deepspeed.comm", "init_distributed", self._start_with_timeout)
        wrap("accelerate.state", "PartialState.__init__", self._start_with_timeout)
        wrap("transformers.training_args", "TrainingArguments.__post_init__", self._training_arguments)

    def _training_arguments(self, finish: Callable[..., None], options: Any, args: Args, kwargs: Config) -> None:
        self._take_timeout(timedelta(seconds=options.ddp_timeout))  # on CPU ranks, the Trainer does not pass it on
        finish(*args, **kwargs)

    def _init_process_group(self, init: Callable[..., None], _: object, args: Args, kwargs: Config) -> None:
        if dist.is_initialized():
            self._take_timeout(inspect.signature(init).bind(*args, **kwargs).arguments.get("timeout"))
        else:
            init(*args, **kwargs)

    def _start_with_timeout(self, start: Callable[..., None], _: object, args: Args, kwargs: Config) -> None:
        self._take_timeout(kwargs.get("timeout"))
        start(*args, **kwargs)

    def _take_timeout(self, timeout: timedelta | None) -> None:
        """A script waits this long for the rank that tokenizes. As in its real runs, the first to name one decides."""
        if timeout and not self._was_started and dist.is_initialized():
            self._was_started = True
            dist.distributed_c10d._set_pg_timeout(timeout)


def refuse_launchers(stop: Callable[[str], NoReturn]) -> None:
    """Stops a script that starts a launcher of its own. Those ranks would train and save, out of our sight."""

    def audit(event: str, arguments: Args) -> None:
        if event not in ("subprocess.Popen", "os.exec", "os.system"):
            return
        given = arguments[0] if event == "os.system" else arguments[1]
        words = given if isinstance(given, list | tuple) else [given]
        launcher = _LAUNCHER.match(" ".join(map(os.fsdecode, words)))
        if launcher:
            stop(launcher["name"])

    sys.addaudithook(audit)
    wrap("torch.distributed.launcher.api", "launch_agent", lambda *_: stop("torchrun"))
