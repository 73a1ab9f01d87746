"""Keeps a script's data real in a dry run, and keeps what is not real out of the user's files."""

import contextlib
import inspect
import io
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from autotune.dryrun.mode import NeedsData, ShapesOnly
from autotune.spec.data import Config
from autotune.training.compat.patching import package_that_called, wrap
from autotune.training.workloads.script.frameworks import Args, Original

_MAKE_NO_DATA = ("deepspeed", "peft", "bitsandbytes")


class RealData:
    """Has the dry device compute on the host for real, while the script prepares its data or loads a batch."""

    def __init__(self, mode: ShapesOnly, scratch: Path) -> None:
        self.is_preparing = True
        self._mode = mode
        self._scratch = scratch
        mode.is_host_data = self._is_data
        wrap("torch.utils.data.dataloader", "DataLoader.__iter__", _load_in_this_process)
        wrap("datasets.arrow_dataset", "Dataset._get_cache_file_path", self._cache_file)
        wrap("torch", "save", self._save_if_real)
        wrap("safetensors.torch", "save_file", self._save_if_real)
        wrap("torch", "Tensor.numpy", self._to_numpy)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Is entered while a batch is loaded."""
        was_preparing, self.is_preparing = self.is_preparing, True
        try:
            yield
        finally:
            self.is_preparing = was_preparing

    def _is_data(self, inputs: list[torch.Tensor]) -> bool:
        return self.is_preparing and all(map(self._mode.has_values, inputs)) and not _is_making_weights()

    def _cache_file(self, locate: Original, dataset: Any, args: Args, kwargs: Config) -> str:
        """The user's cache is read and never added to, for a column may come from a model that has no weights."""
        path = Path(locate(*args, **kwargs))
        is_cached = any(path.parent.glob(f"{path.stem}*"))  # several processes write a file each
        return str(path if is_cached else self._scratch / path.name)

    def _save_if_real(self, save: Original, _: object, args: Args, kwargs: Config) -> None:
        if self.is_preparing and all(map(self._mode.has_values, _tensors_within([args[:1], kwargs]))):
            save(*args, **kwargs)

    def _to_numpy(self, convert: Original, tensor: torch.Tensor, args: Args, kwargs: Config) -> Any:
        """Stops a script that makes data with a model, such as images, and would keep those zeros for its training."""
        if not self.is_preparing or self._mode.has_values(tensor):
            return convert(*args, **kwargs)
        is_trls = package_that_called(sys._getframe(1), passing_over="torch") == "trl"  # which uses `datasets`
        if not is_trls and not _is_making_weights():
            raise NeedsData("the script prepares its data from a model's output, which needs the weights")
        return convert(*args, **kwargs)


def _tensors_within(value: object) -> list[torch.Tensor]:
    """Gives the tensors that pickling a value would write."""
    found = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> str | None:
            if isinstance(part, torch.Tensor):
                found.append(part)
            return "left out" if isinstance(part, torch.Tensor | io.IOBase) else None

    with Path(os.devnull).open("wb") as nowhere:
        Finder(nowhere).dump(value)
    return found


def _is_making_weights() -> bool:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in _MAKE_NO_DATA or module == "autotune.dryrun.script.weights":
            return True
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
    return False


def _load_in_this_process(iterate: Original, loader: Any, args: Args, kwargs: Config) -> Any:
    """Tensors without data cannot be sent from one process to another."""
    vars(loader).update(num_workers=0, persistent_workers=False, pin_memory=False, prefetch_factor=None, timeout=0)
    return iterate(*args, **kwargs)
