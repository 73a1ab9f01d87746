"""Brings what an earlier release stored up to date, in memory. The files themselves are left as they are.

Release 0.1.0 recorded some things only in words, such as a stop's cause and a note's kind. This is the one place that
reads those words. They are that release's, so they stay the same whatever today's code says.
"""

import re
from collections.abc import Callable

from pydantic import BaseModel

from autotune.spec import stop
from autotune.spec.data import Config
from autotune.spec.notes import NoteKind
from autotune.spec.outcome import Outcome
from autotune.spec.prediction import PlanAnswer
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.stop import StopCause
from autotune.spec.workload import Origin

# Each pattern is an earlier release's phrase, and its function gives today's words for a match.
_REWORDED: dict[str, Callable[[re.Match[str]], str]] = {
    r"its (\d{1,18}) trials were spent": lambda found: stop.trials_spent(int(found[1])).text,
    r"no candidate was left that should fit and does different work": lambda _: stop.NOTHING_LEFT.text,
    r"the sampler had nothing left to draw": lambda _: stop.SAMPLER_EXHAUSTED.text,
    r"the rest of the time was needed to confirm(?! the best)": lambda _: stop.TIME_KEPT.text,
    r"more trials were unlikely to pay: the best one left was expected to gain (\d+\.\d)%": lambda found: (
        stop.converged(float(found[1]) / 100).text
    ),
    r", and tensors may take ": lambda _: ", and the limit for tensors is ",
    r"an update took (\S+) times as long as the best's": lambda found: (
        f"a step took {found[1]} times as long as with the best config"
    ),
}


def in_todays_words(reason: str) -> str:
    """Gives a stored reason as it is shown today. The stored field keeps its words, for programs that read them."""
    for pattern, reworded in _REWORDED.items():
        reason = re.sub(pattern, reworded, reason)
    return reason


def migrated(kind: type[BaseModel], content: Config) -> Config:
    """Gives the stored `content` of a `kind` with the fields that later releases added."""
    added: Config = {}
    if kind in (Outcome, PlanAnswer) and "note_kinds" not in content:
        added["note_kinds"] = [_kind_of(str(note)) for note in content.get("notes", [])]
    if kind is Outcome and "stop_causes" not in content:
        added["stop_causes"] = [_cause_of(str(content.get("reason", "")), content.get("status"))]
    if kind is Record and "broken_op" not in content:
        added["broken_op"] = _broken_op_in(str(content.get("reason")))
        added["estimate"] = _with_caveat_cause(content.get("estimate"))
    return content | added


def _broken_op_in(reason: str) -> str | None:
    failed_build = re.match(r"DeepSpeed's (\w+Builder) failed", reason)
    return failed_build[1] if failed_build else None


def _with_caveat_cause(estimate: object) -> object:
    if not isinstance(estimate, dict) or not estimate.get("caveat"):
        return estimate
    cause = str(estimate["caveat"]).partition(", so ")[0]
    return estimate | {"caveat_cause": cause}


def _kind_of(note: str) -> NoteKind:
    return NoteKind.OTHER_ALGORITHM if note.startswith("Another optimizer: ") else NoteKind.UNKNOWN


def _cause_of(reason: str, status: object) -> StopCause:
    if reason[:1].isupper():  # it is a whole sentence
        return StopCause.KILLED if status == "interrupted" else StopCause.ERROR
    if "the time was up" in reason:
        return StopCause.TIME_UP
    if "the time was needed to confirm" in reason:
        return StopCause.TIME_KEPT_TO_CONFIRM
    return StopCause.UNKNOWN


def with_origin(setup: Setup, command: list[str] | None) -> Setup:
    """Release 0.1.0 kept a script's command only in job.json, and always launched it in the working folder."""
    script = setup.script
    if not script or script.origin or not command:
        return setup
    origin = Origin(words=command, folder=script.launch.folder)
    return setup.model_copy(update={"script": script.model_copy(update={"origin": origin})})
