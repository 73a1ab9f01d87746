"""Counts the bytes of live tensor storages, which is what a GPU's allocator would report."""

import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.spec.units import format_size

_SECONDS_FOR_GLOO = 0.003


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Meter(TorchDispatchMode):
    """While entered, sees every CPU tensor that is made, and raises as soon as they exceed `limit`."""

    supports_higher_order_operators = True

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.now = 0
        self._peak = self._highest = 0
        self._gloo_may_hold = False
        self._storages: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._freed: list[int] = []  # gloo's threads free tensors too, and only append here

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would quietly run eager code under the meter

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._gloo_may_hold |= op.namespace == "c10d"
        for tensor in tensors_in(result):
            self.track(tensor)
        return result

    def track(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor
        self._settle()
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        known, reference = self._storages.get(key) or (0, weakref.ref(storage, lambda _: self._freed.append(key)))
        self._storages[key] = size, reference
        self.now += size - known
        if self._gloo_may_hold and self.now > self._highest:
            # gloo's thread lets go of a finished collective's tensors whenever it next runs. They are not the config's.
            time.sleep(_SECONDS_FOR_GLOO)
            self._gloo_may_hold = False
            self._settle()
        self._peak, self._highest = max(self._peak, self.now), max(self._highest, self.now)
        if self.limit and size > known and self.now > self.limit:
            raise torch.OutOfMemoryError(
                f"CPU rank out of memory: {format_size(size)} more makes {format_size(self.now)} of tensors, "
                f"over the limit of {format_size(self.limit)}"
            )
        return tensor

    def take_peak(self) -> int:
        """The peak since the last call."""
        self._settle()
        peak, self._peak = self._peak, self.now
        return peak

    def _settle(self) -> None:
        while self._freed:
            self.now -= self._storages.pop(self._freed.pop())[0]
