"""The estimates that the page asks for. They pass the queue by, and are kept only until the service stops."""

import logging
import queue
import secrets
import threading
import time
from pathlib import Path
from typing import Literal

from autotune.service.estimate_process import Estimated, run_estimate
from autotune.service.state import Full
from autotune.service.turns import Turns
from autotune.spec.data import Config
from autotune.spec.errors import explain

_MAX_WAITING = 10
_MAX_KEPT = 200
# A job that waits asks for the cores five times a second. So with this pause, a row of estimates cannot starve it.
_SECONDS_FOR_A_TRIAL_TO_START = 0.5
_log = logging.getLogger(__name__)


class EstimateView(Estimated):
    """An estimate is `waiting` for a timed trial or for another estimate, and then `running`."""

    id: str
    status: Literal["waiting", "running", "ok", "failed"] = "waiting"


class Estimates:
    """Makes estimates one at a time, in a thread of its own."""

    def __init__(self, service_folder: Path, own_keys: Config) -> None:
        self._folder, self._own_keys = service_folder, own_keys
        self._views: dict[str, EstimateView] = {}
        self._waiting: queue.Queue[tuple[str, Config]] = queue.Queue(_MAX_WAITING)
        self._lock = threading.Lock()
        threading.Thread(target=self._work, daemon=True).start()  # its process dies with it

    def submit(self, content: Config) -> EstimateView:
        """Accepts a job that has been admitted."""
        view = EstimateView(id=secrets.token_hex(6))
        with self._lock:
            if self._waiting.full():
                raise Full(f"{_MAX_WAITING} estimates are waiting. Try again in a minute.")
            if len(self._views) >= _MAX_KEPT:
                del self._views[next(iter(self._views))]
            self._views[view.id] = view
            self._waiting.put((view.id, content | self._own_keys))
        return view

    def find(self, id: str) -> EstimateView | None:
        """Gives the estimate with this id, if it is still kept."""
        return self._views.get(id)

    def _work(self) -> None:
        while True:
            id, content = self._waiting.get()
            try:
                estimated = self._estimate(id, content)
            except Exception as error:  # one estimate's trouble must not end the thread
                _log.exception("Estimate %s failed", id)
                estimated = Estimated(reason=explain(error))
            self._views[id] = EstimateView(id=id, status="ok" if estimated.answer else "failed", **dict(estimated))
            time.sleep(_SECONDS_FOR_A_TRIAL_TO_START)

    def _estimate(self, id: str, content: Config) -> Estimated:
        """An estimate that has to make way for a job starts again after it."""
        turns = Turns(self._folder)
        estimated = None
        while not estimated:
            self._views[id] = EstimateView(id=id, status="waiting")
            with turns.for_an_estimate():
                self._views[id] = EstimateView(id=id, status="running")
                estimated = run_estimate(content, self._folder, turns.must_make_way)
        return estimated
