"""Measures the host memory that a node's ranks hold and that the kernel cannot take back.

That is their anonymous and shared memory, with that of all their descendants, such as data-loader workers. A page that
several of them share counts once. A mapped file, such as a checkpoint, does not count.

An exact reading walks every page of a process, which takes seconds for a large one and slows it down. A rough reading
is free, but counts a shared page in each process. So the rough one only tells when an exact one is worth making.
"""

import contextlib
import threading
import time
from collections.abc import Callable

import psutil

from autotune.spec.units import MIB
from autotune.worker.cgroups import PROC, read_counters

_ROUGH_SECONDS = 0.05  # between two rough readings, for memory can grow fast
_LISTING_SECONDS = 0.5  # between two searches for descendants, which go through all processes of the machine
_PAUSE_IN_READINGS = 50  # while nothing seems to grow; a copy on write grows unseen, so they cannot stop altogether
# A rise above the peak is worth an exact reading from this size on:
_MIN_GROWTH_SHARE = 0.01
_MIN_GROWTH_BYTES = 16 * MIB


class HostUse:
    """The peak of what the ranks of one task hold."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._closed = threading.Event()
        self._pids: list[int] = []
        self._listing_due = 0.0
        self._reading_due = 0.0
        self._counted_twice = 0  # by a rough reading, at the time of the last exact one

    def follow(self, running_ranks: Callable[[], list[int]]) -> None:
        """Measures in a thread of its own until `close`. `running_ranks` gives their process ids at that moment."""
        threading.Thread(target=self._follow, args=(running_ranks,), daemon=True).start()

    def close(self) -> None:
        """Stops measuring. The peak stays."""
        self._closed.set()

    def _follow(self, running_ranks: Callable[[], list[int]]) -> None:
        while not self._closed.wait(_ROUGH_SECONDS):
            ranks = running_ranks()
            if time.monotonic() >= self._listing_due or not set(ranks) <= set(self._pids):
                self._pids = with_descendants(ranks)
                self._listing_due = time.monotonic() + _LISTING_SECONDS
            rough = sum(map(_rough_bytes, self._pids))
            if rough > self.peak_bytes and (self._seems_to_grow(rough) or time.monotonic() >= self._reading_due):
                self._read_exactly(rough)

    def _seems_to_grow(self, rough: int) -> bool:
        growth = rough - self._counted_twice - self.peak_bytes
        return growth > max(_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE * self.peak_bytes)

    def _read_exactly(self, rough: int) -> None:
        started = time.thread_time()
        exact = held_bytes(self._pids)
        self._reading_due = time.monotonic() + _PAUSE_IN_READINGS * (time.thread_time() - started)
        self._counted_twice = max(0, rough - exact)
        self.peak_bytes = max(self.peak_bytes, exact)


def with_descendants(pids: list[int]) -> list[int]:
    """Gives these processes and all that descend from them."""
    found = list(pids)
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found += [process.pid for process in psutil.Process(pid).children(recursive=True)]
    return found


def held_bytes(pids: list[int]) -> int:
    """Gives exactly what these processes hold together."""
    return sum(map(_own_share, pids))


def _own_share(pid: int) -> int:
    try:
        sizes = read_counters(PROC / f"{pid}/smaps_rollup")
    except OSError:  # it has ended, or the kernel is older than 4.14
        return _rough_bytes(pid)
    if "Pss_Anon" not in sizes:  # before Linux 5.3, where each of these two is too high in a way of its own
        return min(sizes.get("Pss", 0), _rough_bytes(pid))
    return sizes["Pss_Anon"] + sizes["Pss_Shmem"]


def _rough_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, KeyError):
        sizes = read_counters(PROC / f"{pid}/status")
        return sizes["RssAnon"] + sizes["RssShmem"]
    with contextlib.suppress(psutil.Error):  # this is not Linux, or the process has ended
        return psutil.Process(pid).memory_info().rss
    return 0
