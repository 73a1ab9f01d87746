"""Counts the time that a service's job has had, so that a restart neither renews that time nor uses it up."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from autotune.spec.atomic import write_json
from autotune.spec.data import Data
from autotune.store.damage import read_if_sound

_SAVE_SECONDS = 5  # a service that is killed forgets at most this much


class TimeSpent(Data):
    """The time of all of a job's turns so far. It is stored as time_spent.json."""

    seconds: float = 0.0


@contextlib.contextmanager
def counting_time(folder: Path) -> Iterator[float]:
    """Gives the seconds that the job in `folder` has had before, and adds those that pass meanwhile."""
    path = folder / "time_spent.json"
    before = (read_if_sound(path, TimeSpent) or TimeSpent()).seconds
    started = time.monotonic()
    has_ended = threading.Event()

    def keep_saving() -> None:
        is_last = False
        while not is_last:
            is_last = has_ended.wait(_SAVE_SECONDS)
            with contextlib.suppress(OSError):  # the job itself meets a full disk, and says so
                write_json(path, TimeSpent(seconds=before + time.monotonic() - started))

    saving = threading.Thread(target=keep_saving)
    saving.start()
    try:
        yield before
    finally:
        has_ended.set()
        saving.join()
