"""Tells someone that a sweep has ended."""

import time
import urllib.parse

from autotune.report.sweep import sweep_text
from autotune.spec.sweep_summary import SweepSummary

_PAUSES = (0, 1, 3)  # before each try, in seconds
_SECONDS_TO_ANSWER = 10


def send(url: str, summary: SweepSummary) -> str | None:
    """Posts the summary, with a `text` that chat services show. Gives the problem, if there is one."""
    import httpx

    body = summary.model_dump(mode="json", exclude={"jobs": {"__all__": {"job"}}}) | {"text": sweep_text(summary)}
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            with httpx.stream("POST", url, json=body, timeout=_SECONDS_TO_ANSWER) as answer:
                if answer.is_success:
                    return None
                problem = f"it answered {answer.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = type(error).__name__
    # The rest of the URL is usually a secret.
    host = urllib.parse.urlsplit(url).hostname
    return f"The webhook at {host} failed {len(_PAUSES)} times ({problem}). The summary is saved: check the URL."
