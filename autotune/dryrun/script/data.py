"""Keeps a script's data real in a dry run, and keeps what is not real out of the user's files."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from autotune.dryrun.mode import ShapesOnly
from autotune.spec.data import Config
from autotune.training.compat.patching import wrap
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
        if self.is_preparing and self._is_real([args, kwargs]):
            save(*args, **kwargs)

    def _is_real(self, value: Any) -> bool:
        if isinstance(value, torch.nn.Module):
            return False
        if isinstance(value, torch.Tensor):
            return value.is_cpu and self._mode.has_values(value)
        if isinstance(value, Mapping):
            return all(map(self._is_real, value.values()))
        return not isinstance(value, list | tuple) or all(map(self._is_real, value))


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
