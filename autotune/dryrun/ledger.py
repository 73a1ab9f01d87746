"""Every storage of a dry run: where it lives, how large it is, and when it came and went."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from autotune.dryrun.recorder import Recorder
from autotune.spec.estimate import PINNED_PADDING
from autotune.spec.trace import Event

_CUDA_BLOCK = 512  # the caching allocator rounds up to this


@dataclass(slots=True, eq=False)
class Entry:
    """An entry is one allocation, on the device or on the host."""

    size: int
    on_device: bool
    born: int  # in the ledger's time, or for the host in the number of its own allocations
    category: str
    died: int | None = None
    is_pinned: bool = False
    padding: "Entry | None" = None  # of pinned memory, which is released with it
    gathers_parameters: bool = False  # a communication buffer, of the kind that prefetching piles up
    has_values: bool = False
    values: torch.UntypedStorage | None = None  # the real memory behind a small device tensor
    reference: weakref.ref[Any] | None = None  # its callback releases the entry, but only while it is kept


class Ledger:
    """The ledger records allocations and their peaks. Its time is the number of device allocations so far."""

    def __init__(self, recorder: Recorder, rounds_like_cuda: bool) -> None:
        self._recorder = recorder
        self.live: dict[int, Entry] = {}  # by the storage's identity
        self.on_device: list[Entry] = []  # by time, the dead ones too
        self.on_host: list[Entry] = []
        self.device_bytes = 0
        self._block = _CUDA_BLOCK if rounds_like_cuda else 1
        self._peak = 0
        self._peak_time = 0

    def add(self, storage: torch.UntypedStorage, size: int, on_device: bool, category: str) -> Entry:
        """Records a storage, which is released when torch frees it."""
        key = storage._cdata
        entry = self.live[key] = self.hold(size, on_device, category)
        entry.reference = weakref.ref(storage, lambda _: self.release(self.live.pop(key)))
        return entry

    def hold(self, size: int, on_device: bool, category: str) -> Entry:
        """Records memory that no tensor stands for, until it is released."""
        entries = self.on_device if on_device else self.on_host
        entry = Entry(size, on_device, len(entries), category)
        entries.append(entry)
        if on_device:
            entry.size += -size % self._block  # up to a whole number of blocks
            self._recorder.record(Event.ALLOCATE, entry.size, self._recorder.stream)
            self.device_bytes += entry.size
            if self.device_bytes > self._peak:
                self._peak = self.device_bytes
                self._peak_time = entry.born
        return entry

    def hold_briefly(self, size: int, on_device: bool, category: str) -> None:
        """Records memory that is freed again within one operation, such as a kernel's workspace."""
        self.release(self.hold(size, on_device, category))

    def release(self, entry: Entry) -> None:
        """Records that an entry's memory is free."""
        entry.died = len(self.on_device if entry.on_device else self.on_host)
        entry.values = None
        if entry.on_device:
            self.device_bytes -= entry.size
            self._recorder.record(Event.FREE, entry.born)
        elif entry.padding:
            self.release(entry.padding)

    def note_use(self, tensor: torch.Tensor, stream: int) -> None:
        """Records that a stream uses a tensor, so that its memory must outlast that stream's work."""
        entry = self.find(tensor)
        if entry and entry.on_device:
            self._recorder.record(Event.USE, entry.born, stream)

    def pin(self, tensor: torch.Tensor) -> None:
        """Records that a host tensor is pinned, so that the device can copy it by itself."""
        entry = self.find(tensor)
        if entry:
            entry.is_pinned = True

    def pad_to_a_power_of_two(self, pinned: torch.Tensor) -> None:
        """Rounds a tensor's memory up, as torch's allocator of pinned memory does."""
        entry = self.find(pinned)
        if entry and entry.size:
            padded_size = 1 << (entry.size - 1).bit_length()
            entry.padding = self.hold(padded_size - entry.size, on_device=False, category=PINNED_PADDING)

    def find(self, tensor: torch.Tensor) -> Entry | None:
        """Gives the entry of a tensor's storage, or None if it was made outside the dry run."""
        return self.live.get(tensor.untyped_storage()._cdata)

    def take_peak(self) -> tuple[int, int]:
        """Gives the device's peak since the last call, and its time."""
        peak = self._peak
        self._peak = self.device_bytes
        return peak, self._peak_time

    def held_at(self, time: int, sizes: list[int] | None = None) -> dict[str, int]:
        """Gives the device's bytes by category, just after the allocation that was made at `time`.

        `sizes` can give each allocation another size than its own.
        """
        held: dict[str, int] = {}
        for entry in self.on_device[: time + 1]:
            if entry.died is None or entry.died > time:
                held[entry.category] = held.get(entry.category, 0) + (sizes[entry.born] if sizes else entry.size)
        return held


def held_over_time(entries: list[Entry], sizes: list[int]) -> numpy.ndarray:
    """Gives the bytes that are held just after each allocation, of all those on the device or all on the host."""
    end = len(entries)
    changes = numpy.array([*sizes, 0])
    numpy.subtract.at(changes, [end if entry.died is None else entry.died for entry in entries], sizes)
    return changes.cumsum()[:end]
