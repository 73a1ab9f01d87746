"""Every storage of a dry run: where it lives, how large it is, and when it came and went."""

import weakref
from typing import Any

import torch

_CUDA_BLOCK = 512  # the caching allocator rounds up to this


class Entry:
    __slots__ = ("born", "died", "has_values", "holder", "on_device", "reference", "size", "values")

    def __init__(self, size: int, on_device: bool, born: int, holder: str) -> None:
        self.size, self.on_device, self.born, self.holder = size, on_device, born, holder
        self.died: int | None = None
        self.has_values = False
        self.values: torch.UntypedStorage | None = None  # the real memory behind a small device tensor
        self.reference: weakref.ref[Any] | None = None


class Ledger:
    """Time here is the number of allocations so far."""

    def __init__(self, rounds_like_cuda: bool) -> None:
        self.live: dict[int, Entry] = {}
        self.on_device: list[Entry] = []
        self.device_bytes = self.host_bytes = self.host_peak = 0
        self._block = _CUDA_BLOCK if rounds_like_cuda else 1
        self._peak = self._peak_time = 0

    def add(self, storage: torch.UntypedStorage, size: int, on_device: bool, holder: str) -> Entry:
        key = storage._cdata
        entry = self.live[key] = self.hold(size, on_device, holder)
        entry.reference = weakref.ref(storage, lambda _: self.release(self.live.pop(key)))
        return entry

    def hold(self, size: int, on_device: bool, holder: str) -> Entry:
        """Memory that no tensor stands for, such as a kernel's workspace."""
        entry = Entry(size, on_device, len(self.on_device), holder)
        if on_device:
            entry.size = -(-size // self._block) * self._block
            self.on_device.append(entry)
            self.device_bytes += entry.size
            if self.device_bytes > self._peak:
                self._peak, self._peak_time = self.device_bytes, entry.born
        else:
            self.host_bytes += size
            self.host_peak = max(self.host_peak, self.host_bytes)
        return entry

    def release(self, entry: Entry) -> None:
        entry.died, entry.values = len(self.on_device), None
        if entry.on_device:
            self.device_bytes -= entry.size
        else:
            self.host_bytes -= entry.size

    def find(self, tensor: torch.Tensor) -> Entry | None:
        return self.live.get(tensor.untyped_storage()._cdata)

    def take_peak(self) -> tuple[int, int]:
        """The device's peak since the last call, and its time."""
        peak, self._peak = self._peak, self.device_bytes
        return peak, self._peak_time

    def held_at(self, time: int) -> dict[str, int]:
        held: dict[str, int] = {}
        for entry in self.on_device[: time + 1]:
            if entry.died is None or entry.died > time:
                held[entry.holder] = held.get(entry.holder, 0) + entry.size
        return held
