"""Counts the bytes of live tensor storages, which is what a GPU's allocator would report."""

import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.spec.units import format_size

_SECONDS_FOR_GLOO = 0.003  # a pause in which its thread can run


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yields the tensors in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def bytes_in(value: object) -> int:
    """Adds up the sizes of the tensors in nested lists and tuples."""
    return sum(tensor.nbytes for tensor in tensors_in(value))


class Meter(TorchDispatchMode):
    """While entered, the meter sees every CPU tensor that is made, and raises as soon as they exceed `limit`."""

    supports_higher_order_operators = True

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self.now = 0
        self._peak = 0  # since it was last taken
        self._overall_peak = 0
        self._gloo_may_hold = False
        self._storages: dict[int, tuple[int, weakref.ref[Any]]] = {}  # each with its size in bytes
        self._freed: list[int] = []  # gloo's threads free tensors too, and only append here

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile would quietly run eager code under the meter

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace == "c10d":
            self._gloo_may_hold = True
        for tensor in tensors_in(result):
            self.track(tensor)
        return result

    def track(self, tensor: torch.Tensor) -> None:
        """Counts a tensor's storage until it is freed. A storage that is known already may have changed its size."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return
        self._subtract_freed()
        storage = tensor.untyped_storage()
        key = storage._cdata
        size = storage.nbytes()
        if key in self._storages:
            old_size, reference = self._storages[key]
        else:
            old_size = 0
            reference = weakref.ref(storage, lambda _: self._freed.append(key))
        self._storages[key] = size, reference
        self.now += size - old_size
        if self._gloo_may_hold and self.now > self._overall_peak:
            # gloo's thread lets go of a finished collective's tensors whenever it next runs. They are not the config's.
            time.sleep(_SECONDS_FOR_GLOO)
            self._gloo_may_hold = False
            self._subtract_freed()
        self._peak = max(self._peak, self.now)
        self._overall_peak = max(self._overall_peak, self.now)
        if self.limit and size > old_size and self.now > self.limit:
            raise torch.OutOfMemoryError(
                f"CPU rank out of memory: {format_size(size)} more makes {format_size(self.now)} of tensors, "
                f"over the limit of {format_size(self.limit)}"
            )

    def take_peak(self) -> int:
        """Gives the peak since the last call."""
        self._subtract_freed()
        peak = self._peak
        self._peak = self.now
        return peak

    def start_over(self, limit: int | None) -> None:
        """Goes on under another limit, as if there had been no peak so far."""
        self._subtract_freed()
        self.limit = limit
        self._peak = self._overall_peak = self.now

    def _subtract_freed(self) -> None:
        while self._freed:
            size, _ = self._storages.pop(self._freed.pop())
            self.now -= size
