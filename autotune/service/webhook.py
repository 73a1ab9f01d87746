"""Tells someone that a sweep has ended."""

import threading
import time
import urllib.parse

from autotune.inputs.http_client import http_client
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.report.sweep import sweep_text
from autotune.spec.data import Config
from autotune.spec.sweep_summary import SweepSummary

_PAUSES = (0, 1, 3)  # before each try, in seconds
_SECONDS_TO_ANSWER = 10
MAX_SECONDS = sum(_PAUSES) + len(_PAUSES) * _SECONDS_TO_ANSWER
_MIN_SECONDS = 5  # a sweep that is already late must still be able to say so


def send(url: str, summary: SweepSummary, stop: threading.Event) -> str | None:
    """Posts the summary, with a `text` that chat services show. Gives the problem, if there is one.

    It gives up at the sweep's deadline, and when `stop` is set.
    """
    body = summary.model_dump(mode="json", exclude={"jobs": {"__all__": {"job"}}}) | {"text": sweep_text(summary)}
    seconds = min(MAX_SECONDS, max(_MIN_SECONDS, summary.deadline - time.time()))
    ends_at = time.monotonic() + seconds

    def must_give_up() -> bool:
        return stop.is_set() or time.monotonic() > ends_at

    failures: list[str] = []
    for pause in _PAUSES:
        stop.wait(min(pause, ends_at - time.monotonic()))
        if must_give_up():
            break
        try:
            failure = wait_for(lambda: _post(url, body), must_give_up)
        except GaveUp:
            failure = "it did not answer in time"
        if not failure:
            return None
        failures.append(failure)
    host = urllib.parse.urlsplit(url).hostname  # the rest of the URL is usually a secret
    if not failures:
        return f"The webhook at {host} was not called, because the sweep was stopped."
    count = "once" if len(failures) == 1 else f"{len(failures)} times"
    return f"The webhook at {host} failed {count} ({failures[-1]}). The summary is saved: check the URL."


def _post(url: str, body: Config) -> str | None:
    """Makes one try, and gives what went wrong."""
    try:
        with http_client(url, timeout=_SECONDS_TO_ANSWER) as client, client.stream("POST", url, json=body) as answer:
            return None if answer.is_success else f"it answered {answer.status_code}"
    except Exception as error:  # a bad host name or proxy variable is no HTTPError, and must not lose the summary
        return type(error).__name__
